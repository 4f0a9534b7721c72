"""The C library's types: their names, their codes, and the shapes that quantised arrays have."""

import operator
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from softdot._native import BLOCK_COLUMNS, BLOCK_ROWS, SWIZZLED, dtypes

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
GGUF, NVFP4, FP8 = CODES["e2m1_gguf"], CODES["nvfp4"], CODES["fp8"]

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
    FP8: "float8_e4m3fn",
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
} | {"mxfp4": "e2m1", "mxfp8": "e4m3", "mxint8": "int8", "fp8": "e4m3"}

T = TypeVar("T")


def spelled(name: object) -> str:
    """A name in any letter case, and with any separators."""
    plain = name.lower() if isinstance(name, str) else ""
    if plain.isalnum():
        return plain
    return plain.strip().replace("_", "").replace("-", "").replace(" ", "")


def choose(argument: str, value: object, choices: Mapping[str, T]) -> T:
    name = value if isinstance(value, str) and value in choices else spelled(value)
    if name not in choices:
        raise ValueError(f"{argument} is {value!r}, but must be one of {', '.join(choices)}")
    return choices[name]


def format_name(given: object) -> str:
    plain = spelled(given)
    name = FORMAT_NAMES.get(plain, plain)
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
    return code % SWIZZLED


def block_code(format: str, swizzled: bool, block: Sequence[int | None], shape: Shape) -> int:
    """The format of FP8 with these blocks. None, -1 or at least the extent is a whole axis."""
    if format != "e4m3" or swizzled:
        raise ValueError(f"block is {block}, but only e4m3 with plain scales has such blocks")
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise TypeError(f"block is {block!r}, but must be a pair (rows, columns)")
    sizes = []
    for given, extent, least in zip(block, (1, *shape)[-2:], (1, 32), strict=True):
        size = -1 if given is None else operator.index(given)
        listed = least <= size <= 128 and size & (size - 1) == 0
        if not listed and size != -1 and size < max(extent, 1):
            raise ValueError(
                f"block is {tuple(block)}, but its rows must be a power of two up to 128, and its"
                " columns 32, 64 or 128; or either the whole axis"
            )
        sizes.append(size if listed else 0)
    return FP8 + sizes[0] * BLOCK_ROWS + sizes[1] * BLOCK_COLUMNS


def block_of(code: int) -> tuple[int, int]:
    """Of FP8, with 0 for a whole axis."""
    return code % BLOCK_COLUMNS // BLOCK_ROWS, code // BLOCK_COLUMNS


def ties_rows(code: int) -> bool:
    """Whether a matrix's scales cannot be cut with its rows."""
    return bool(code & SWIZZLED) or (dtype_of(code) == FP8 and block_of(code)[0] != 1)


def scale_count(code: int, k: int) -> int:
    return (k + 15) // 16 if dtype_of(code) == NVFP4 else (k + 31) // 32


def quantized_shapes(shape: Sequence[int], code: int) -> tuple[Shape, Shape | None]:
    """Of the data and the scales. For a bad shape the C library says what is wrong."""
    *rows, k = shape or (1,)
    dtype = dtype_of(code)
    if dtype == GGUF:
        return (*rows, (k + 31) // 32 * BLOCK_BYTES[dtype]), None
    if dtype == FP8:
        sizes = block_of(code)[-1 - bool(rows) :]
        grid = [
            -(-n // size) if size else min(n, 1)
            for n, size in zip((*rows[-1:], k), sizes, strict=True)
        ]
        return (*rows, k), (*rows[:-1], *grid)
    data, columns = (*rows, (k * BLOCK_BYTES[dtype] + 31) // 32), scale_count(code, k)
    if code & SWIZZLED and rows:
        return data, (*rows[:-1], (rows[-1] + 127) // 128, (columns + 3) // 4 * 512)
    return data, (*rows, columns)
