"""Fine-tunes a language model on a text, with a loss that never holds all the logits.

By default LoRA trains through frozen MXFP4 weights, which needs the peft package. With --all, every
weight of the float model trains, and PyTorch's own loss trains a second model for comparison.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import softdot.hf

WINDOW = 128
TOLERANCE = 1e-3


def train(model: Any, tokens: Tensor, steps: int, rate: float) -> Iterator[float]:
    """Yields each step's loss. The seed fixes the windows and the dropout."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], rate)
    model.train()
    for start in torch.randint(max(1, len(tokens) - WINDOW), (steps,)).tolist():
        window = tokens[None, start : start + WINDOW].to(model.device)
        loss = model(window, labels=window, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--format", default="mxfp4")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--all", action="store_true", help="train every weight")
    parser.add_argument("--save", type=Path, help="a folder for the result")
    args = parser.parse_args()
    try:
        text = args.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False))
    if len(tokens) < 2:
        parser.error(f"{args.text} has fewer than two tokens")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    where: dict[str, Any] = {"dtype": torch.float32, "device_map": device}
    if args.all:
        usual = AutoModelForCausalLM.from_pretrained(args.model, **where)
        theirs = list(train(usual, tokens, args.steps, 5e-5))
        model = softdot.hf.fuse_loss(AutoModelForCausalLM.from_pretrained(args.model, **where))
        for step, loss in enumerate(train(model, tokens, args.steps, 5e-5)):
            print(f"step {step}: loss {loss:.5f}, and {theirs[step]:.5f} with PyTorch's")
            if not abs(loss - theirs[step]) <= TOLERANCE * theirs[step]:
                sys.exit("the two losses have parted")
    else:
        import peft

        model = softdot.hf.from_pretrained(args.model, args.format, fused_loss=True, **where)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        model = peft.get_peft_model(model, config)
        model.activation_checkpointing_enable()
        for step, loss in enumerate(train(model, tokens, args.steps, 1e-3)):
            print(f"step {step}: loss {loss:.5f}", flush=True)
    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
