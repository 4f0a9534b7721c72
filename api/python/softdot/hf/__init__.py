"""Language models of the transformers library, with their weights quantised."""

import copy
import os
from collections.abc import Iterable
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

from softdot.hf import _stored
from softdot.hf._loss import fuse_loss
from softdot.hf._quantizer import Config
from softdot.nn import Rounding

__all__ = ["from_pretrained", "fuse_loss"]

_HUB_ARGUMENTS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    skip: str | Iterable[str] = (),
    vocabulary_format: str | None = "mxint8",
    rounding: Rounding | None = None,
    activations: str | None = None,
    fused_loss: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a causal language model from safetensors files.

    Weights that the checkpoint has quantised stay as they are. With `format`, the others are
    quantised one at a time as they are read, with the arguments of `softdot.nn.quantize_`.
    `fused_loss` calls `fuse_loss`. The remaining arguments are those of transformers' own
    from_pretrained, such as `dtype` and `device_map`.
    """
    hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
    given = kwargs.pop("config", None)
    config, kwargs = (
        AutoConfig.from_pretrained(name_or_folder, return_unused_kwargs=True, **kwargs)
        if given is None
        else (copy.deepcopy(given), kwargs)
    )
    stored = getattr(config, "quantization_config", None) or {}
    _stored.check(stored)
    config.quantization_config = Config(
        format=format,
        skip=[skip] if isinstance(skip, str) else list(skip),
        vocabulary_format=vocabulary_format,
        rounding=rounding,
        activations=activations or stored.get("activations"),
        fp8_blocks=_stored.fp8_blocks(stored),
    ).to_dict()
    # transformers' own error for a wrong shape does not name the tensor.
    own = {"config": config, "output_loading_info": True, "ignore_mismatched_sizes": True}
    loaded: Any = AutoModelForCausalLM.from_pretrained(name_or_folder, **kwargs | hub | own)
    model, found = loaded
    if found["missing_keys"]:
        raise ValueError(f"the checkpoint lacks the tensor {min(found['missing_keys'])}")
    if found["mismatched_keys"] and not kwargs.get("ignore_mismatched_sizes"):
        name, shape, needed = min(found["mismatched_keys"])
        raise ValueError(f"{name} has shape {tuple(shape)}, but the model needs {tuple(needed)}")
    if fused_loss:
        fuse_loss(model)
    return loaded if kwargs.get("output_loading_info") else model
