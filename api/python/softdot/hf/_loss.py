"""A model's loss from its hidden states."""

import functools
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from softdot import nn
from softdot._ops.linear_loss import linear_cross_entropy
from softdot._ops.scaled_dot import scaled_dot


def logit_options(config: Any) -> dict[str, Any]:
    """What the known models do to their logits."""
    scale = (getattr(config, "logit_scale", None) or 1) / (
        getattr(config, "logits_scaling", None) or 1
    )
    return {"scale": float(scale), "softcap": getattr(config, "final_logit_softcapping", None)}


@torch.no_grad()
def check_logits(theirs: Tensor, ours: Tensor, scale: float, softcap: float | None) -> None:
    ours = softcap * torch.tanh(scale * ours / softcap) if softcap else scale * ours
    if (theirs - ours).norm() > 0.02 * ours.norm():
        raise RuntimeError("this model changes its logits in a way that fuse_loss does not know")


def forward_with_labels(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The model's own forward runs, but its output layer sees only the last position. Its
    loss_function receives those finished logits, and checks ours against them once."""
    head, seen = model.get_output_embeddings(), []
    weight = head.weight.tensor if isinstance(head, nn.Linear) else head.weight
    options = logit_options(model.config.get_text_config())

    def keep(module: Any, inputs: tuple[Tensor]) -> Tensor:
        seen.append(inputs[0])
        return inputs[0][..., -1:, :].detach()

    def loss(
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        hidden = seen[-1]
        if not model._softdot_logits_checked:
            check_logits(logits, scaled_dot(hidden[..., -1:, :], weight, bias=head.bias), **options)
            model._softdot_logits_checked = True
        if shift_labels is None:
            shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        total = linear_cross_entropy(
            hidden,
            weight,
            shift_labels.to(hidden.device).reshape(hidden.shape[:-1]),
            linear_bias=head.bias,
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            **options,
        )
        return (
            total
            if num_items_in_batch is None
            else total / torch.as_tensor(num_items_in_batch).to(total.device)
        )

    usual, model.loss_function = model.loss_function, loss
    try:
        with head.register_forward_pre_hook(keep):
            output = type(model).forward(model, *args, **kwargs | {"return_dict": True})
    finally:
        model.loss_function = usual
    output = type(output)(**{name: x for name, x in output.items() if name != "logits"})
    return output if kwargs.get("return_dict") is not False else output.to_tuple()


def fuse_loss(model: Any) -> Any:
    """Makes a causal language model take its loss from `softdot.linear_cross_entropy`. With
    `labels` it then never holds all the logits, and returns none. Returns the model."""

    @functools.wraps(type(model).forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # An adapter on the output layer needs the logits.
        plain = type(self.get_output_embeddings()) in (nn.Linear, torch.nn.Linear)
        if kwargs.get("labels") is None or not plain:
            return type(self).forward(self, *args, **kwargs)
        return forward_with_labels(self, args, kwargs)

    model._softdot_logits_checked = False
    # A model that is spread over devices has wrapped its forward.
    setattr(
        model,
        "_old_forward" if hasattr(model, "_old_forward") else "forward",
        types.MethodType(forward, model),
    )
    return model
