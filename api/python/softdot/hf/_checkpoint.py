"""Reads one layer's weight from safetensors files, in whichever layout they have it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from softdot._tensor import PARTS, MXTensor
from softdot.nn import _from_state

Matrix = Tensor | MXTensor[Tensor]
Block = Sequence[int | None]
FLOAT_TYPES = "F16", "BF16", "F32", "F64"
# The scales of activations, which stay floats here; and a shape that the model already knows.
UNUSED = "input_scale", "activation_scale", "input_global_scale", "input_scale_ub", "weight_shape"
USUAL_BLOCKS: Sequence[Block] = (128, 128), (1, 128), (1, 32)  # of FP8
WHOLE_ROWS: Sequence[Block] = (1, None), (None, None)
EXPERT_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Checkpoint:
    def __init__(self, files: Iterable[str], rename: Callable[[str], str], blocks: Sequence[Block]):
        self.blocks = *(blocks or USUAL_BLOCKS), *WHOLE_ROWS
        self.places: dict[str, tuple[str, str]] = {}  # the file and the key, by the model's names
        self.types: dict[str, str] = {}
        for path in files:
            if not str(path).endswith(".safetensors"):
                raise ValueError(f"the checkpoint has {path}, but softdot reads only safetensors")
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"cannot read {path}: {error}") from error
            with file:
                for key in file.keys():  # noqa: SIM118
                    self.places[rename(key)] = path, key
                    self.types[rename(key)] = file.get_slice(key).get_dtype()
        self.unread = set(self.places)

    def read(self, name: str) -> Tensor:
        """The file is opened each time, so that none of its pages stay in memory."""
        if name not in self.places:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        self.unread.discard(name)
        path, key = self.places[name]
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
            return tensor.clone()

    def skip(self, *prefixes: str) -> None:
        self.unread -= {name for name in self.unread if name.startswith(prefixes)}

    # ---- A linear layer ----

    def has(self, layer: str) -> bool:
        return any(
            f"{layer}.{name}" in self.places for name in ("weight", "weight_packed", "weight.form")
        )

    def holder(self, tied: Sequence[str]) -> str:
        """Of layers that share a weight, the one that has it. Saving leaves each of them a form."""
        with_data = (layer for layer in tied if f"{layer}.weight.data" in self.places)
        return next(with_data, "") or next(filter(self.has, tied), "")

    def is_quantized(self, layer: str) -> bool:
        return self.has(layer) and self.types.get(f"{layer}.weight") not in FLOAT_TYPES

    def own(self, weight: str) -> MXTensor[Tensor]:
        names = "form", "data", *(n for n in PARTS[1:] if f"{weight}.{n}" in self.places)
        return _from_state({name: self.read(f"{weight}.{name}") for name in names})

    def matrix(self, layer: str) -> Matrix:
        def read(name: str) -> Tensor:
            return self.read(f"{layer}.{name}")

        def has(name: str) -> bool:
            return f"{layer}.{name}" in self.places

        self.unread -= {f"{layer}.{name}" for name in UNUSED}
        if has("weight.form"):
            return self.own(f"{layer}.weight")
        if not self.is_quantized(layer):
            return read("weight")
        data = read("weight_packed" if has("weight_packed") else "weight")
        # Despite its name, weight_scale_inv multiplies too.
        if not has("weight_scale_inv") and not has("weight_scale"):
            raise ValueError(
                f"the checkpoint lacks the tensor {layer}.weight_scale_inv or {layer}.weight_scale"
            )
        scales = read("weight_scale_inv" if has("weight_scale_inv") else "weight_scale")
        if data.dtype == torch.float8_e4m3fn:
            return self.fp8(data, scales)
        if data.element_size() > 1 or scales.element_size() > 1:
            raise ValueError(
                f"its weight is {data.dtype} with scales of {scales.dtype}, but softdot reads only"
                " E4M3 FP8, MXFP8, MXFP6, MXFP4 and NVFP4"
            )
        if scales.dtype != torch.float8_e4m3fn:
            # compressed-tensors' MXFP6 is always E2M3, with 24 bytes a block.
            six_bits = has("weight_packed") and data.numel() == 24 * scales.numel()
            return MXTensor(data, scales, "e2m3" if six_bits else "mxfp4")
        # ModelOpt's tensor scale multiplies, and that of compressed-tensors divides.
        own = (
            1 / read("weight_global_scale").float()
            if has("weight_packed")
            else read("weight_scale_2")
        )
        return MXTensor(data, scales, "nvfp4", tensor_scale=own.float().reshape(()))

    def fp8(self, data: Tensor, scales: Tensor) -> MXTensor[Tensor]:
        """If no block has scales of this shape, the error names the shape for the first."""
        if scales.ndim < 2:
            return MXTensor(data, scales, "e4m3", block=(1 if scales.numel() > 1 else None, None))
        if scales.ndim == data.ndim + 2:  # ModelOpt keeps an axis of 1 for each side of a block
            scales = scales.squeeze((-3, -1))

        def fits(block: Block) -> bool:
            sides = zip(data.shape[-2:], block, strict=True)
            return scales.shape[-2:] == tuple(-(-n // (size or n)) for n, size in sides)

        block = next(filter(fits, self.blocks), self.blocks[0])
        if tuple(block) == (1, 32) and scales.element_size() == 1:
            return MXTensor(data, scales, "mxfp8")
        return MXTensor(data, scales, "e4m3", block=block)

    # ---- Experts ----

    def first_expert(self, layer: str) -> Sequence[str] | None:
        return next((names for names in EXPERT_NAMES if self.has(f"{layer}.0.{names[0]}")), None)

    def has_experts(self, layer: str) -> bool:
        return f"{layer}.gate_up_proj" in self.places or self.first_expert(layer) is not None

    def are_quantized(self, layer: str) -> bool:
        names = self.first_expert(layer)
        if names:
            return self.is_quantized(f"{layer}.0.{names[0]}")
        fused = self.types.get(f"{layer}.gate_up_proj", "F32") not in FLOAT_TYPES
        return fused or any(
            f"{layer}.{n}" in self.places for n in ("gate_up_proj_blocks", "gate_up.form")
        )

    def experts(self, layer: str, which: str, count: int, transposed: bool) -> Matrix:
        """`which` is gate_up or down."""
        fused, names = f"{layer}.{which}_proj", self.first_expert(layer)
        if f"{layer}.gate_up.form" in self.places:
            return self.own(f"{layer}.{which}")
        if f"{layer}.gate_up_proj_blocks" in self.places:
            return MXTensor(self.read(f"{fused}_blocks"), self.read(f"{fused}_scales"), "mxfp4")
        if names is None:
            x = self.read(fused)
            if x.dtype == torch.float8_e4m3fn and not transposed:
                return self.fp8(x, self.read(f"{fused}_scale_inv"))
            return x.mT if transposed else x
        own = names[:2] if which == "gate_up" else names[2:]
        return stacked(
            [self.matrix(f"{layer}.{e}.{name}") for e in range(count) for name in own], count
        )


def stacked(matrices: list[Any], count: int) -> Matrix:
    """Joins the rows of matrices of one shape and format, and cuts them into `count` again."""

    def joined(arrays: Iterable[Tensor]) -> Tensor:
        return torch.unflatten(torch.cat(list(arrays)), 0, (count, -1))

    if isinstance(matrices[0], Tensor):
        return joined(matrices)
    first, rows = matrices[0], len(matrices[0])
    if any(getattr(q, "_form", None) != first._form for q in matrices):
        raise ValueError("its experts differ in their formats")
    if first.block and len(matrices) > count and rows % (first.block[0] or rows + 1):
        matrices = [q[0:rows] for q in matrices]  # each row then has scales of its own
    tensor_scale = None
    if first.tensor_scale is not None:
        tensor_scale = joined(q.tensor_scale.expand(rows, 1) for q in matrices)
        alike = bool((tensor_scale == tensor_scale[:, :1]).all())
        tensor_scale = tensor_scale[:, :1].clone() if alike else tensor_scale
    data, scales = joined(q.data for q in matrices), joined(q.scales for q in matrices)
    return MXTensor(
        data, scales, first.format, k=first.k, tensor_scale=tensor_scale, block=matrices[0].block
    )
