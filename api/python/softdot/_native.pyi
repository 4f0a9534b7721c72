version: str

def run(operation: int, stream: int, scale: float, /, *options_and_arrays: object) -> None:
    """Runs one call without the GIL.

    Three integer options follow, and then each array with its dtype code, as _codes.py lists them.
    An array is a DLPack capsule or has the buffer protocol; an absent one is None.
    """

def plan(operation: int, stream: int, scale: float, /, *options_and_arrays: object) -> str:
    """Checks the arguments of `run`, and names its kernel. A shape may stand for an array."""

def devices() -> list[str]: ...
def describe(device: int, /) -> tuple[str, int]:
    """A line about a CUDA device, or about the CPU for -1, and the CPU threads that it uses."""

def dtypes() -> list[tuple[str, int, str, int, int, int]]:
    """The C library's type table, with the fields of _codes.DType."""

def xla_handlers() -> dict[str, object]:
    """By platform; empty if the package was built without jaxlib."""
