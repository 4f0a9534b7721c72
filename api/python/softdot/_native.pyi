from collections.abc import Callable, Sequence
from typing import Any

version: str
BLOCK_COLUMNS: int
BLOCK_ROWS: int
LOSS_STATS: int  # the numbers in a row's statistics, beside one for each target
MAX_TOP_K: int
SWIZZLED: int

def bind(call: str, options: tuple[str, ...], arrays: tuple[str, ...], inputs: int, /) -> bytes:
    """Looks up the names of native/request.h. The first `inputs` arrays are read, the rest written.

    An option that is not listed there is the caller's own, and is never read.
    """

def run(
    binding: bytes,
    options: tuple[object, ...],
    arrays: Sequence[tuple[object, ...] | None],
    stream: int,
    threads: int,
    allocate: Callable[[int, int], tuple[object, ...]] | None,
    /,
) -> None:
    """Runs one call without the GIL.

    `arrays` is a list. Each is None, or a tuple of its memory and its dtype's code. The memory is a
    DLPack capsule or has the buffer protocol. After a capsule and its code may come the bytes of
    its storage, and its offset there in items.

    `allocate(device, bytes)` returns such a tuple for the call's scratch. With None the library
    allocates. `threads` is 0 for the library's own number.
    """

def plan(
    binding: bytes,
    options: tuple[object, ...],
    arrays: Sequence[tuple[object, ...] | None],
    stream: int,
    threads: int,
    allocate: None,
    /,
) -> str:
    """Checks the arguments of `run`, and names its kernel. A shape may stand for memory."""

def meet_torch(
    tensor: type,
    parameter: type,
    exchange: object,
    to_dlpack: object,
    stream_of: object,
    thread_count: Callable[[], int],
    allocate: Callable[[int, int], tuple[object, ...]],
    /,
) -> None:
    """Gives `run_tensors` what it needs of PyTorch. `exchange` is DLPack's C table, or None."""

def run_tensors(
    binding: bytes,
    options: tuple[object, ...],
    inputs: tuple[Any, ...],
    out: tuple[Any, ...] | None,
    make_results: Callable[..., tuple[Any, ...]],
    framework: object,
    may_require_grad: bool,
    /,
) -> tuple[tuple[Any, ...], bool] | None:
    """Runs one call, and returns its outputs and whether any of the given tensors requires a
    gradient. Without `out` they come from make_results(framework, inputs, options).

    It does nothing and returns None if a tensor is more than plain memory, or requires a gradient
    that it may not.
    """

def devices() -> list[str]: ...
def describe(device: int, threads: int = 0, /) -> tuple[str, int]:
    """A line about a CUDA device, or about the CPU for -1, and the CPU threads that it uses."""

def dtypes() -> list[tuple[str, int, str, int, int, int]]:
    """The C library's type table, with the fields of _formats.DType."""

def xla_handlers() -> dict[str, object]:
    """By platform; empty if the package was built without jaxlib."""
