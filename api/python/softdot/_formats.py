"""The C library's types: their names, their codes, and the shapes that quantised arrays have."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from softdot._native import SWIZZLED, dtypes

Shape = tuple[int, ...]
Layout = Literal["packed", "unpacked", "gguf"]


class DType(NamedTuple):
    name: str
    code: int
    kind: str
    element: int  # the type whose codes it holds
    scale: int  # the type of its array of scales, or 0
    block_bytes: int  # that 32 elements take


DTYPES = {row[1]: DType(*row) for row in dtypes()}
CODES = {t.name: t.code for t in DTYPES.values()}
BLOCK_BYTES = {t.code: t.block_bytes for t in DTYPES.values()}
SCALE_TYPES = {t.code: t.scale for t in DTYPES.values()}
GGUF, NVFP4 = CODES["e2m1_gguf"], CODES["nvfp4"]

# The codes of the dtypes that arrays have, by NumPy's names. Quantised data travels as bytes.
FLOATS = {t.name.replace("f", "float"): t.code for t in DTYPES.values() if t.kind == "FLOAT"}
INTEGERS = {t.name.replace("i", "int"): t.code for t in DTYPES.values() if t.kind == "INTEGER"}
ARRAY_TYPES = FLOATS | INTEGERS | {"bool": CODES["bool"], "uint8": CODES["int8"]}
FLOAT_NAMES = {
    spelling: name
    for name in FLOATS
    for spelling in (name, name.replace("float", "f"), name.replace("float", "fp"))
} | {"half": "float16", "single": "float32", "double": "float64"}

# What PyTorch, JAX and ml_dtypes call the types whose bytes are those of a dtype.
BYTE_TYPES = {
    CODES["e4m3"]: "float8_e4m3fn",
    CODES["e5m2"]: "float8_e5m2",
    CODES["e2m1"]: "float4_e2m1fn_x2",
    CODES["int8"]: "int8",
    CODES["e8m0"]: "float8_e8m0fnu",
    CODES["e3m2_unpacked"]: "float6_e3m2fn",
    CODES["e2m3_unpacked"]: "float6_e2m3fn",
    CODES["e2m1_unpacked"]: "float4_e2m1fn",
    CODES["nvfp4"]: "float4_e2m1fn_x2",
}


def _layouts(format: DType) -> dict[str, int]:
    others = {t.kind: t.code for t in DTYPES.values() if t.element == format.code}
    layouts = {"packed": format.code, "unpacked": others.get("UNPACKED", format.code)}
    return layouts | ({"gguf": others["GGUF"]} if "GGUF" in others else {})


# The dtype of each of a format's layouts.
FORMATS = {t.name: _layouts(t) for t in DTYPES.values() if t.kind == "MX"}
FORMATS["nvfp4"] = {"packed": NVFP4}

# Other names of the formats, without their separators. "mxfp6" and "fp4" would each fit two.
FORMAT_NAMES = {
    f"{family}{name}{suffix}": name
    for name in FORMATS
    if name.startswith("e")
    for bits in [BLOCK_BYTES[CODES[name]] // 4]
    for family in ("", f"mxfp{bits}", f"fp{bits}", f"float{bits}")
    for suffix in ("", "fn")
} | {"mxfp4": "e2m1", "mxfp8": "e4m3", "mxint8": "int8"}

T = TypeVar("T")


def spelled(name: object) -> str:
    """A name in any letter case, and with any separators."""
    plain = name.strip().lower() if isinstance(name, str) else ""
    return plain.replace("_", "").replace("-", "").replace(" ", "")


def choose(argument: str, value: object, choices: Mapping[str, T]) -> T:
    name = value if isinstance(value, str) and value in choices else spelled(value)
    if name not in choices:
        raise ValueError(f"{argument} is {value!r}, but must be one of {', '.join(choices)}")
    return choices[name]


def format_name(given: object) -> str:
    name = FORMAT_NAMES.get(spelled(given), spelled(given))
    if name not in FORMATS:
        raise ValueError(
            f"format is {given!r}, but must be one of mxfp4, mxfp8, {', '.join(FORMATS)}"
        )
    return name


def format_code(format: str, layout: str, swizzled: bool) -> int:
    """An operand's format, as native/request.h defines it."""
    dtype = choose(f"for {format}, layout", layout, FORMATS[format])
    if swizzled and dtype == GGUF:
        raise ValueError("swizzled is set, but gguf blocks hold their own scales")
    return dtype | (SWIZZLED if swizzled else 0)


def dtype_of(code: int) -> int:
    return code & ~SWIZZLED


def scale_count(code: int, k: int) -> int:
    return (k + 15) // 16 if dtype_of(code) == NVFP4 else (k + 31) // 32


def quantized_shapes(shape: Sequence[int], code: int) -> tuple[Shape, Shape | None]:
    """Of the data and the scales. For a bad shape the C library says what is wrong."""
    *rows, k = shape or (1,)
    dtype = dtype_of(code)
    if dtype == GGUF:
        return (*rows, (k + 31) // 32 * BLOCK_BYTES[dtype]), None
    data, columns = (*rows, (k * BLOCK_BYTES[dtype] + 31) // 32), scale_count(code, k)
    if code & SWIZZLED and rows:
        return data, (*rows[:-1], (rows[-1] + 127) // 128, (columns + 3) // 4 * 512)
    return data, (*rows, columns)
