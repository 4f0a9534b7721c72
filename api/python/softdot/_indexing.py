"""Indexing an MXTensor's leading axes and rows. Its last axis always stays whole."""

import math
from typing import Any

import numpy as np

from softdot._formats import FP8, block_of, dtype_of, scale_count
from softdot._frameworks.base import Framework
from softdot._native import BLOCK_ROWS, SWIZZLED
from softdot._record import Array, Arrays

ALL = slice(None)


def axes_taken(entry: Any) -> int:
    if entry is None or entry is Ellipsis:
        return 0
    return int(entry.ndim) if "bool" in str(getattr(entry, "dtype", "")) else 1


def is_all(entry: Any) -> bool:
    return isinstance(entry, slice) and entry == ALL


def read_index(index: Any, rank: int) -> list[Any]:
    """Entries that take up exactly the axes before the last."""
    given = index if isinstance(index, tuple) else (index,)
    # JAX takes no list as an index, and NumPy would make floats of an empty one.
    entries = [np.asarray(e, None if e else int) if isinstance(e, list) else e for e in given]
    left = rank - sum(map(axes_taken, entries))
    gaps = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if left < 0 or len(gaps) > 1:
        raise IndexError(f"the index is {index!r}, which does not fit an MXTensor of {rank} axes")
    gap = gaps[0] if gaps else len(entries)
    entries[gap : gap + 1] = [ALL] * left
    if not is_all(entries[-1]):
        raise IndexError("an MXTensor's last axis holds its blocks, and cannot be indexed")
    return entries[:-1]


def unswizzled(scales: Array, rows: int, columns: int) -> Array:
    *batch, bands, width = scales.shape
    tiles = scales.reshape(*batch, bands, width // 512, 32, 4, 4).swapaxes(-4, -2)
    return tiles.reshape(*batch, bands * 128, width // 128)[..., :rows, :columns]


def pick_tensor_scale(xp: Framework, tensor_scale: Array, data: Array, entries: list[Any]) -> Array:
    if tensor_scale is None or math.prod(tensor_scale.shape) == 1:
        return (
            tensor_scale
            if tensor_scale is None or not tensor_scale.ndim
            else tensor_scale.reshape(())
        )
    of_rows = xp.math.broadcast_to(tensor_scale[..., 0], data.shape[:-1])[tuple(entries)]
    if of_rows.ndim == 0:
        return xp.take(of_rows, "tensor_scale", data, xp.float32)
    if not of_rows.shape[-1]:
        return xp.constant(data, 1.0, xp.float32)
    # While the rows still lie in one matrix that has one scale, the faster kernels apply.
    alike = tensor_scale.shape[-2] == 1 and (isinstance(entries[-1], slice) or entries[-1] is None)
    return of_rows[..., :1, None] if alike else of_rows[..., None]


def pick(xp: Framework, parts: Arrays, code: int, k: int, index: Any) -> tuple[Arrays, int]:
    """The result's arrays and format. Rows keep sharing scales while matrices are whole."""
    data, scales, tensor_scale = parts
    entries = read_index(index, data.ndim)
    if code & SWIZZLED and not is_all(entries[-1]):
        scales, code = unswizzled(scales, data.shape[-2], scale_count(code, k)), code & ~SWIZZLED
    if dtype_of(code) == FP8 and entries and not is_all(entries[-1]):
        rows = block_of(code)[0]
        scales = scales[..., xp.arange(data, data.shape[-2]) // (rows or data.shape[-2] + 1), :]
        code += (1 - rows) * BLOCK_ROWS
    whole = (*entries, ALL)
    picked = data[whole], None if scales is None else scales[whole]
    return (*picked, pick_tensor_scale(xp, tensor_scale, data, entries)), code
