"""Softmax of rows that are sharded over a torch.distributed group, with autograd.

Every rank of the group makes the same calls, on its own slice of each row. Slices may differ in
length, and be empty. A rank sends two numbers a row going forward, and one going backward.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from softdot import _codes, _torch_ops, sharded

__all__ = ["log_softmax", "softmax"]


def _gather(own: Tensor, group: Any) -> list[Tensor]:
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, own, group=group)
    return parts


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, mask: Tensor | None, *settings: Any
    ) -> Tensor:
        group, axis, scale, log, empty_rows, dtype = ctx.settings = settings
        # Outside the group a collective would do nothing, and leave the statistics unwritten.
        if dist.get_rank(group) < 0:
            raise ValueError("this process is not in the group")
        own = torch.stack(sharded.stats(x, axis, scale=scale, bias=bias, mask=mask))
        max, sum = torch.cat(_gather(own, group), axis % x.ndim + 1)
        y = sharded.finish(
            x,
            max,
            sum,
            axis,
            scale=scale,
            log=log,
            bias=bias,
            mask=mask,
            empty_rows=empty_rows,
            dtype=dtype,
        )
        _torch_ops.remember(ctx, x, bias, mask, y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (y, mask), (group, axis, scale, log, empty_rows, _) = ctx.saved_tensors, ctx.settings
        own = sharded.backward_stats(y, dy, axis, scale=scale, log=log, empty_rows=empty_rows)
        sums = torch.cat(_gather(own, group), axis)

        def gradient(scale: float, dtype: torch.dtype) -> Tensor:
            dx = torch.empty_like(y, dtype=dtype)
            return sharded.backward_finish(
                y, dy, sums, axis, scale=scale, log=log, mask=mask, empty_rows=empty_rows, out=dx
            )

        return *_torch_ops.input_gradients(ctx, scale, gradient), *[None] * 7


def softmax(
    x: Tensor,
    axis: int = -1,
    *,
    group: Any = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    empty_rows: _codes.EmptyRows = "nan",
    dtype: object = None,
) -> Tensor:
    """This rank's slice of `softdot.softmax` over whole rows. None means the default group."""
    y: Tensor = _Softmax.apply(x, bias, mask, group, axis, scale, False, empty_rows, dtype)
    return y


def log_softmax(
    x: Tensor,
    axis: int = -1,
    *,
    group: Any = None,
    scale: float = 1.0,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    empty_rows: _codes.EmptyRows = "nan",
    dtype: object = None,
) -> Tensor:
    """The logarithm of `softmax`, with the same arguments."""
    y: Tensor = _Softmax.apply(x, bias, mask, group, axis, scale, True, empty_rows, dtype)
    return y
