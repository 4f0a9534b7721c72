"""Prints GPT-2's perplexity on a text, with softdot in every linear layer and softmax.

Each format is compared with PyTorch on the same dequantised weights, and the program fails if the
two differ by more than 0.1%. It needs torch and transformers, and runs on the CPU.

The output layer is quantised too, and GPT-2's suffers badly in four bits. That is why NVFP4's
perplexity is in the thousands; with torchao's quantiser it is the same.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import softdot

FORMATS = {"f32": None, "MXFP8": "e4m3", "MXFP6": "e2m3", "MXFP4": "e2m1", "NVFP4": "nvfp4"}
TOLERANCE = 1e-3

Weights = softdot.MXTensor[Tensor] | Tensor
Product = Callable[[Tensor, Any], Tensor]


class Linear(nn.Module):
    def __init__(self, weights: Weights, bias: Tensor | None, product: Product):
        super().__init__()
        self.weights, self.bias, self.product = weights, bias, product

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(x, self.weights)
        return y if self.bias is None else y + self.bias


def attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **_: object
) -> tuple[Tensor, Tensor]:
    weights = softdot.softmax(softdot.scaled_dot(q, k), scale=scaling, causal=True)
    return softdot.scaled_dot(weights, v.mT).transpose(1, 2), weights


def with_linears(model: Any, make: Callable[[Tensor, Tensor | None], nn.Module]) -> Any:
    """A copy of the model, in which `make` gets each layer's [outputs, inputs] weights and bias."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D | nn.Linear):
            weights = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            model.set_submodule(name, make(weights, layer.bias))
    return model


def perplexity(model: Any, windows: list[Tensor], log_softmax: Callable[..., Tensor]) -> float:
    losses = [
        -log_softmax(model(tokens[None, :-1]).logits[0], -1).gather(1, tokens[1:, None])
        for tokens in windows
    ]
    return math.exp(torch.cat(losses).double().mean())


def compare(model: Any, windows: list[Tensor], format: Any) -> tuple[float, float]:
    """The perplexity with softdot, and with PyTorch."""

    def ours(weights: Tensor, bias: Tensor | None) -> nn.Module:
        stored = softdot.quantize(weights, format) if format else weights
        return Linear(stored, bias, softdot.scaled_dot)

    def theirs(weights: Tensor, bias: Tensor | None) -> nn.Module:
        values = softdot.quantize(weights, format).dequantize() if format else weights
        return Linear(values, bias, nn.functional.linear)

    swapped = with_linears(model, ours)
    swapped.set_attn_implementation("softdot")
    return (
        perplexity(swapped, windows, softdot.log_softmax),
        perplexity(with_linears(model, theirs), windows, torch.log_softmax),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    args = parser.parse_args()
    try:
        text = args.text.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False))
    if len(tokens) < 2:
        parser.error(f"{args.text} has fewer than two tokens")

    torch.set_grad_enabled(False)
    AttentionInterface.register("softdot", attention)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    context = model.config.n_positions
    windows = [tokens[i : i + context + 1] for i in range(0, len(tokens) - 1, context)]
    print(f"{len(tokens)} tokens\n{'weights':8}{'softdot':>12}{'PyTorch':>12}{'difference':>12}")
    for name, format in FORMATS.items():
        ours, theirs = compare(model, windows, format)
        difference = abs(ours / theirs - 1)
        print(f"{name:8}{ours:12.4f}{theirs:12.4f}{difference:12.1e}", flush=True)
        if not difference <= TOLERANCE:
            sys.exit(f"with {name} weights, softdot and PyTorch disagree")


if __name__ == "__main__":
    main()
