"""Language models of the transformers library, with their weights quantised."""

import os
from collections.abc import Iterable
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM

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
_METHODS = "softdot", "mxfp4", "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "nvfp4"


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
        else (given, kwargs)
    )
    stored = getattr(config, "quantization_config", None) or {}
    method = stored.get("quant_method", "modelopt") if stored else "softdot"
    if method not in _METHODS:
        raise ValueError(
            f"the checkpoint's quant_method is {method!r}, but must be one of {', '.join(_METHODS)}"
        )
    config.quantization_config = Config(
        format=format,
        skip=[skip] if isinstance(skip, str) else list(skip),
        vocabulary_format=vocabulary_format,
        rounding=rounding,
        activations=activations or stored.get("activations"),
        weight_block_size=stored.get("weight_block_size"),
    ).to_dict()
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        name_or_folder, config=config, output_loading_info=True, **kwargs | hub
    )
    model, found = loaded
    if found["missing_keys"]:
        raise ValueError(f"the checkpoint lacks the tensor {min(found['missing_keys'])}")
    return fuse_loss(model) if fused_loss else model
