"""The quantizer "softdot". It reads the weights of the layers that it replaces, and transformers
loads all the rest."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from softdot import nn
from softdot._tensor import MXTensor
from softdot.hf._checkpoint import FLOAT_TYPES, Checkpoint, Matrix


@register_quantization_config("softdot")
@dataclass
class Config(QuantizationConfigMixin):
    format: str | None = None
    skip: list[str] = field(default_factory=list)
    vocabulary_format: str | None = None
    rounding: Any = None
    activations: str | None = None
    fp8_blocks: list[list[int]] = field(default_factory=list)  # that the checkpoint names
    quant_method: Any = "softdot"


def renaming_for(model: Any) -> Callable[[str], str]:
    """From a checkpoint's key to the model's. Some checkpoints lack the base model's prefix."""
    rules = [r for r in get_model_conversion_mapping(model) if isinstance(r, WeightRenaming)]
    children = {name for name, _ in model.named_children()}

    def rename(key: str) -> str:
        for rule in rules:
            key = rule.rename_source_key(key)[0]
        return key if key.partition(".")[0] in children else f"{model.base_model_prefix}.{key}"

    return rename


def tie(model: Any) -> None:
    """A model without values has not shared its weights yet."""
    for target, source in model.all_tied_weights_keys.items():
        layer, _, name = target.rpartition(".")
        setattr(model.get_submodule(layer), name, model.get_parameter(source))


class Unsaved(torch.nn.ParameterList):
    """Parameters that no checkpoint is expected to have."""

    def _save_to_state_dict(self, *args: Any) -> None:
        pass


@register_quantizer("softdot")
class Quantizer(HfQuantizer):
    quantization_config: Config
    is_trainable = is_compileable = True

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        c = self.quantization_config
        files = Checkpoint(kwargs["checkpoint_files"], renaming_for(model), c.fp8_blocks)
        tie(model)
        wanted = {group[0] for group in nn._layers(model, c.skip)}
        self.later, self.devices, replaced = [], kwargs.get("device_map") or {}, []
        for group in tqdm(nn._layers(model, ()), desc="Reading layers"):
            vocabulary = nn._is_vocabulary(model, group)
            format = c.vocabulary_format if vocabulary and c.format else c.format
            encode = (
                nn._quantizer(format, None if vocabulary else c.rounding)
                if format and group[0] in wanted
                else None
            )
            try:
                tensors = self.read(model.get_submodule(group[0]), group, files, encode)
            except (TypeError, ValueError) as error:
                raise ValueError(f"cannot load {group[0]}: {error}") from error
            if tensors:
                nn._replace(model, group, tensors, c.activations)
                replaced += group
            elif encode:  # only transformers knows how to make this weight from the checkpoint's
                self.later.append((group, encode))
        self.check_the_rest(model, files, replaced)
        self.hide_weights(model)
        read = (key for name, (_, key) in files.places.items() if name not in files.unread)
        taken = {
            re.sub(r"\\\.\d+\\\.", r"\\.\\d+\\.", re.escape(key))
            for key in (*read, *files.places.keys() - files.unread)
        }
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *(f"^{key}$" for key in taken),
        }
        model.all_tied_weights_keys = {
            target: source
            for target, source in model.all_tied_weights_keys.items()
            if target.rpartition(".")[0] not in replaced or target.endswith(".bias")
        }

    def hide_weights(self, model: Any) -> None:
        """transformers would take them for missing, and overwrite them."""
        self.hidden = [
            (layer, name, weight)
            for layer in model.modules()
            for name, weight in layer.named_children()
            if isinstance(weight, nn.Weight)
        ]
        for layer, name, weight in self.hidden:
            delattr(layer, name)
            # It cuts a tied bias to the rows of the weight.
            setattr(layer, name, torch.empty(weight.shape[0], 0, device="cpu"))
            layer._is_hf_initialized = True
        # The weights may hold the only parameter, which transformers asks for the model's device.
        model.of_hidden = Unsaved(x for _, _, weight in self.hidden for x in weight.parameters())

    def read(
        self, module: Any, group: list[str], files: Checkpoint, encode: Any
    ) -> list[MXTensor[Any]]:
        """Gives nothing for a layer that is left to transformers."""
        shapes = [tuple(x.shape) for x in nn._matrices_of(module).values()]
        found: list[Matrix] = []
        if len(shapes) == 2:
            if files.are_quantized(group[0]) or (encode and files.has_experts(group[0])):
                found = [
                    files.experts(group[0], which, shapes[0][0], module.is_transposed)
                    for which in ("gate_up", "down")
                ]
        elif (name := files.holder(group)) and (encode or files.is_quantized(name)):
            x = files.matrix(name)
            found = [x.mT if isinstance(x, torch.Tensor) and hasattr(module, "nf") else x]
            files.skip(*(f"{other}.weight" for other in group if other != name))
        for x, shape in zip(found, shapes, strict=False):
            if tuple(x.shape) != shape:
                raise ValueError(
                    f"its weight has shape {tuple(x.shape)}, but the model needs {shape}"
                )
        return [
            (encode(x) if isinstance(x, torch.Tensor) else x).to(self.device_of(group[0]))
            for x in found
        ]

    def device_of(self, layer: str) -> Any:
        devices = self.devices if isinstance(self.devices, dict) else {}
        holders = [name for name in devices if f"{layer}.".startswith(f"{name}." if name else "")]
        device = devices[max(holders, key=len)] if holders else "cpu"
        if device == "disk":
            raise ValueError(f"device_map puts {layer} on the disk, but it must be in memory")
        return device

    def check_the_rest(self, model: Any, files: Checkpoint, replaced: list[str]) -> None:
        """transformers would cast quantised bytes to floats, and pass over their scales."""
        own, layers = model.state_dict(), tuple(f"{name}." for name in replaced)
        for name in sorted(files.unread):
            packed = (
                files.types[name] not in FLOAT_TYPES
                and name in own
                and own[name].is_floating_point()
            )
            stray = name not in own and (
                name.startswith(layers)
                or re.search(r"\.(weight_|qweight)|_proj_(blocks|scale)", name)
            )
            if packed or stray:
                raise ValueError(
                    f"the checkpoint has the tensor {files.places[name][1]}, whose layout softdot"
                    " cannot read"
                )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        c = self.quantization_config
        del model.of_hidden
        for layer, name, weight in self.hidden:
            setattr(layer, name, weight)
        for group, encode in self.later:
            matrices = nn._matrices_of(model.get_submodule(group[0])).values()
            nn._replace(model, group, [encode(x) for x in matrices], c.activations)
        del self.hidden, self.later  # the model keeps its quantizer
        # Saving would undo the load's joins and transposes, on the quantised arrays too.
        model._weight_conversions = [
            rule for rule in model._weight_conversions if isinstance(rule, WeightRenaming)
        ]
        model.config.quantization_config = Config(activations=c.activations)
        return model
