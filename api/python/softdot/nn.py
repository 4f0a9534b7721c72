"""PyTorch modules whose weights stay quantised, and `quantize_`, which puts them into a model.

The weights are frozen. Gradients flow through them, to the inputs and the biases.
"""

import fnmatch
import json
from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from softdot import _formats
from softdot._frameworks.torch import framework
from softdot._frameworks.torch_eager import eager
from softdot._ops.experts import experts
from softdot._ops.quantize import quantize
from softdot._ops.scaled_dot import DOT, Options, scaled_dot
from softdot._tensor import PARTS, MXTensor

__all__ = ["Embedding", "Experts", "Linear", "Weight", "quantize_"]

Rounding = Literal["floor", "rceil", "even"]
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_BUFFERS = tuple(f"_{name}" for name in PARTS)
_FEW_ROWS = 8  # up to which quantising the activations gains nothing
_TENSOR_NAMES = frozenset(name for name in dir(Tensor) if not name.startswith("_"))
_REMEDY = "name its layer in `skip`, or use weight.tensor.dequantize()"


class Weight(torch.nn.Module):
    """An MXTensor as a module, so that it moves and is saved with its model. Layers that hold the
    same one are tied.

    It keeps all of its arrays as integers, which no change of a model's dtype touches.
    """

    requires_grad = False
    _floats: Tensor

    def __init__(self, tensor: MXTensor[Tensor], dtype: torch.dtype | None = None):
        super().__init__()
        self.register_buffer("_floats", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)
        self.tensor = tensor

    @property
    def tensor(self) -> MXTensor[Tensor]:
        parts = tuple([self._buffers[name] for name in _BUFFERS])
        if self._types is not None:
            typed = zip(parts, self._types, strict=True)
            parts = tuple([x if x is None else x.view(dtype) for x, dtype in typed])
        return MXTensor._from_parts(parts, *self._form)

    @tensor.setter
    def tensor(self, given: MXTensor[Tensor]) -> None:
        parts = given._aligned_parts()
        self._form = given._form
        types: list[Any] = [None if x is None else x.dtype for x in parts]
        self._types = None if set(types) <= {None, torch.uint8} else types
        for name, x in zip(_BUFFERS, parts, strict=True):
            own = None if x is None else x.detach().view(_INTEGERS[x.element_size()])
            self.register_buffer(name, own, persistent=False)
        if isinstance(self._floats, torch.nn.Parameter):
            self._show_as_parameter()

    def _show_as_parameter(self) -> None:
        """Gives `parameters()` an empty, frozen one on this device. It is never saved."""
        floats = torch.empty(0, dtype=self.dtype, device=self.device)
        self._floats = torch.nn.Parameter(floats, requires_grad=False)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.tensor.shape)

    @property
    def device(self) -> torch.device:
        return self.get_buffer("_data").device

    @property
    def dtype(self) -> torch.dtype:
        """That of the model's floats."""
        return self._floats.dtype

    def extra_repr(self) -> str:
        return f"{self.tensor}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Module.type casts integers too. Of such a change, the arrays take only the device."""

        def keeping_bits(x: Tensor) -> Tensor:
            y = fn(x)
            return y if y.dtype == x.dtype or x.is_floating_point() else x.to(y.device)

        return super()._apply(keeping_bits, recurse)

    # Some models compute with a layer's weight themselves, and never call the layer.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear:
            return _linear(*args, **kwargs or {})
        name = getattr(function, "__name__", function)
        raise TypeError(f"{name} cannot take a quantised weight; {_REMEDY}")

    def __matmul__(self, x: Tensor) -> Tensor:
        return _linear(x, self) if x.ndim < 2 else _linear(x.mT, self).mT

    def _refuse(self, other: Any) -> NoReturn:
        raise TypeError(f"this operator cannot take a quantised weight; {_REMEDY}")

    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if name in _TENSOR_NAMES:
            raise AttributeError(f"a quantised weight has no {name}; {_REMEDY}")
        return super().__getattr__(name)

    # A state_dict has the MXTensor's arrays in their own types, and its other arguments as JSON.

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        state = self.tensor.__getstate__()
        arrays = {name: x for name in PARTS if (x := state.pop(name)) is not None}
        state["arrays"] = list(arrays)
        arrays["form"] = torch.tensor(
            list(json.dumps(state).encode()), dtype=torch.uint8, device="cpu"
        )
        destination.update({prefix + name: x.contiguous() for name, x in arrays.items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """The weight takes the stored format, whichever it had before."""
        own = {
            key.removeprefix(prefix): x for key, x in state_dict.items() if key.startswith(prefix)
        }
        unexpected_keys += [prefix + name for name in own.keys() - {"form", *PARTS}]
        if "data" not in own or "form" not in own:
            missing_keys += [prefix + name for name in self.state_dict() if name not in own]
            return
        try:
            stored = _from_state(own)
            if stored.shape != self.tensor.shape:
                raise ValueError(
                    f"its shape is {stored.shape}, but the model's is {self.tensor.shape}"
                )
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {prefix[:-1]}: {error}")
            return
        keeps = local_metadata.get("assign_to_params_buffers") or self.device.type == "meta"
        parts = [x if x is None or keeps else x.to(self.device, copy=True) for x in stored._parts]
        self.tensor = MXTensor._from_parts(tuple(parts), *stored._form)


def _from_state(arrays: dict[str, Tensor]) -> MXTensor[Tensor]:
    form = json.loads(bytes(arrays["form"].tolist()))
    for name in set(form.pop("arrays")) - arrays.keys():
        raise ValueError(f"it lacks its {name}")
    return MXTensor(
        arrays["data"], arrays.get("scales"), tensor_scale=arrays.get("tensor_scale"), **form
    )


def _as_weight(given: MXTensor[Tensor] | Weight, axes: int) -> Weight:
    weight = given if isinstance(given, Weight) else Weight(given)
    if len(weight.shape) != axes:
        raise ValueError(f"a weight has shape {tuple(weight.shape)}, but must have {axes} axes")
    return weight


def _as_parameter(bias: Tensor | None) -> Any:
    return (
        bias if bias is None or isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
    )


def _needs_no_reading(x: Tensor, activations: str | None) -> bool:
    plain = type(x) is Tensor and x.ndim > 1 and x.dtype in eager.floats
    return plain and (activations is None or x.numel() <= _FEW_ROWS * x.shape[-1])


def _linear(
    input: Tensor, weight: Weight, bias: Tensor | None = None, activations: str | None = None
) -> Tensor:
    x = input
    if not eager.is_eager():  # asking for the device would show in a small layer's time
        device = x.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            x = x.to(torch.get_autocast_dtype(device))
    elif bias is None and weight._types is None and _needs_no_reading(x, activations):
        # While decoding, scaled_dot's reading of its arguments is a tenth of a small model's time.
        own, (_, _, code, k) = weight._buffers, weight._form
        arrays = x, None, None, own["_data"], own["_scales"], None, None
        y: Tensor = framework.call(DOT, arrays, Options(0, 0, 0, code, k, x.dtype, 0, False))[0]
        return y
    rounds = (
        activations is not None
        and x.numel() > _FEW_ROWS * x.shape[-1]
        and not (x.requires_grad and torch.is_grad_enabled())
    )
    a = quantize(x, activations, "rceil") if rounds and activations else x
    return scaled_dot(a, weight.tensor, bias=bias, dtype=x.dtype)


class Linear(torch.nn.Linear):
    """torch.nn.Linear with a quantised weight [out_features, in_features].

    With activations="mxint8", an input of more than eight rows is quantised too, unless it needs a
    gradient. That is faster on a CPU without AMX, and slightly less exact.
    """

    weight: Any

    def __init__(
        self,
        weight: MXTensor[Tensor] | Weight,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
    ):
        torch.nn.Module.__init__(self)
        self.weight = _as_weight(weight, 2)
        self.out_features, self.in_features = self.weight.shape
        self.register_parameter("bias", _as_parameter(bias))
        self.activations = None if activations is None else _formats.format_name(activations)

    def reset_parameters(self) -> None:
        """A frozen weight has no initial value."""

    def forward(self, input: Tensor) -> Tensor:
        return _linear(input, self.weight, self.bias, self.activations)


class Embedding(torch.nn.Module):
    """torch.nn.Embedding with a quantised weight. It decodes only the rows that it looks up."""

    def __init__(self, weight: MXTensor[Tensor] | Weight):
        super().__init__()
        self.weight = _as_weight(weight, 2)
        self.num_embeddings, self.embedding_dim = self.weight.shape

    def forward(self, input: Tensor) -> Tensor:
        # Indexing would take a negative index from the end; this one is then out of range.
        rows = torch.where(input < 0, self.num_embeddings, input).reshape(-1)
        values = self.weight.tensor[rows].dequantize(self.weight.dtype)
        return values.reshape(*input.shape, self.embedding_dim)


class Experts(torch.nn.Module):
    """`softdot.experts` with its weights. It is called with x, the indices and the weights, as
    transformers calls its own experts."""

    def __init__(
        self,
        gate_up: MXTensor[Tensor] | Weight,
        down: MXTensor[Tensor] | Weight,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        *,
        activation: Literal["swiglu", "gpt_oss"] = "swiglu",
    ):
        super().__init__()
        self.gate_up, self.down = _as_weight(gate_up, 3), _as_weight(down, 3)
        self.num_experts, self.activation = self.down.shape[0], activation
        # These are the names that checkpoints use.
        self.register_parameter("gate_up_proj_bias", _as_parameter(gate_up_bias))
        self.register_parameter("down_proj_bias", _as_parameter(down_bias))

    def forward(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        return experts(
            x,
            indices,
            weights,
            self.gate_up.tensor,
            self.down.tensor,
            gate_up_bias=self._parameters["gate_up_proj_bias"],
            down_bias=self._parameters["down_proj_bias"],
            activation=self.activation,
        )


# ---- Whole models ----


def _activation_of(module: Any) -> Any:
    """That of transformers' experts, if `softdot.experts` computes the same; else None."""
    weights = {name for name, _ in module.named_parameters()}
    if weights - {"gate_up_proj_bias", "down_proj_bias"} != {"gate_up_proj", "down_proj"}:
        return None
    if not hasattr(module, "_apply_gate") or getattr(module, "has_post_expert_norm", False):
        return None
    both = torch.linspace(-40, 40, 64, device="cpu")[torch.arange(64, device="cpu") * 37 % 64][None]
    gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    known = {
        "swiglu": functional.silu(both[:, :32]) * both[:, 32:],
        "gpt_oss": gate * torch.sigmoid(1.702 * gate) * (up + 1),
    }
    found = module._apply_gate(both)
    return next((name for name, y in known.items() if torch.allclose(found, y)), None)


def _matrices_of(module: Any) -> dict[str, Tensor]:
    """The weights of a module that can be replaced, with K last. Subclasses may do more."""
    if type(module) is torch.nn.Linear or (
        type(module) is torch.nn.Embedding and module.max_norm is None
    ):
        return {"weight": module.weight}
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):  # GPT-2's linear layer
        return {"weight": module.weight.mT}
    if "gate_up_proj" in module._parameters and _activation_of(module):
        both = {name: module._parameters[name] for name in ("gate_up_proj", "down_proj")}
        return {name: x.mT if module.is_transposed else x for name, x in both.items()}
    return {}


def _rebuilt(module: Any, weights: list[Weight], activations: str | None) -> torch.nn.Module:
    if len(weights) == 2:
        biases = (getattr(module, f"{name}_proj_bias", None) for name in ("gate_up", "down"))
        return Experts(weights[0], weights[1], *biases, activation=_activation_of(module))
    if isinstance(module, torch.nn.Embedding):
        return Embedding(weights[0])
    return Linear(weights[0], module.bias, activations=activations)


def _is_skipped(name: str, skip: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in skip)


def _layers(model: Any, skip: str | Iterable[str]) -> list[list[str]]:
    """The names of the layers that can be quantised, in groups that share their weights."""
    patterns = [skip] if isinstance(skip, str) else list(skip)
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in patterns:
        if not any(_is_skipped(name, [pattern]) for name in modules):
            raise ValueError(f"skip has {pattern!r}, but no module of the model has such a name")
    holders: dict[int, dict[str, None]] = {}
    for name, module in modules.items():
        for own in module.parameters(recurse=False):
            holders.setdefault(id(own), {})[name] = None
    taken = {
        name
        for name, m in modules.items()
        if name and _matrices_of(m) and not _is_skipped(name, patterns)
    }
    groups = []
    for name in filter(taken.__contains__, modules):
        first = next(iter(_matrices_of(modules[name])))
        group = list(holders[id(modules[name]._parameters[first])])
        # A weight that any other module holds would exist twice.
        if group[0] == name and taken.issuperset(group):
            groups.append(group)
    return groups


def _is_vocabulary(model: Any, group: list[str]) -> bool:
    output = getattr(model, "get_output_embeddings", lambda: None)()
    return any(
        m is output or isinstance(m, torch.nn.Embedding) for m in map(model.get_submodule, group)
    )


def _quantizer(format: str, rounding: Rounding | None) -> Callable[[Tensor], MXTensor[Tensor]]:
    name, plain = _formats.format_name(format), _formats.spelled(format)
    usual: Rounding = "floor" if name == "nvfp4" or plain == "fp8" else "even"
    return lambda x: quantize(x.detach(), format, rounding or usual)


def _replace(
    model: Any, group: list[str], tensors: list[MXTensor[Tensor]], activations: str | None
) -> None:
    dtype = next(model.get_submodule(group[0]).parameters()).dtype
    weights = [Weight(tensor, dtype) for tensor in tensors]
    for name in group:
        old = model.get_submodule(name)
        model.set_submodule(name, _rebuilt(old, weights, activations).train(old.training))
    # transformers and many programs take a model's device and dtype from its first parameter.
    if next(model.parameters(), None) is None:
        next(m for m in model.modules() if isinstance(m, Weight))._show_as_parameter()


def quantize_(
    model: Any,
    format: str = "mxfp4",
    skip: str | Iterable[str] = (),
    *,
    vocabulary_format: str | None = "mxint8",
    rounding: Rounding | None = None,
    activations: str | None = None,
) -> Any:
    """Replaces a model's linear layers, embeddings and experts by quantised ones, and returns it.

    `skip` has names of modules that stay as they are, with all that they contain. A name may be any
    run of the parts between its dots, and may have wildcards: "lm_head", "layers.0" or "*_proj".
    Embeddings and the output layer lose the most, so they take `vocabulary_format`; None leaves
    them alone. MX formats round "even" unless `rounding` says otherwise. `activations` is as in
    Linear.
    """
    encoders = _quantizer(format, rounding), _quantizer(vocabulary_format or format, None)
    groups = _layers(model, skip)
    activations = None if activations is None else _formats.format_name(activations)
    if not groups and _matrices_of(model):
        raise ValueError(
            "the model is a single layer, which cannot replace itself; wrap it in Sequential"
        )
    # Whatever is wrong must show before any layer has changed.
    for group in groups:
        for x in _matrices_of(model.get_submodule(group[0])).values():
            encoders[_is_vocabulary(model, group)](x[..., :1, :])
    for group in groups:
        vocabulary = _is_vocabulary(model, group)
        if vocabulary_format is not None or not vocabulary:
            matrices = _matrices_of(model.get_submodule(group[0])).values()
            _replace(model, group, [encoders[vocabulary](x) for x in matrices], activations)
    return model
