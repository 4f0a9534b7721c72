"""Prints a language model's size, perplexity and speed in each format."""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import softdot.hf

FORMATS = ["mxint8", "fp8", "mxfp8", "mxfp6_e2m3", "nvfp4", "mxfp4"]
WINDOW = 512
DECODED = 32


def perplexity(model: Any, tokens: Tensor) -> float:
    total = 0.0
    for start in range(0, len(tokens) - 1, WINDOW):
        window = tokens[start : start + WINDOW + 1]
        logits = model(window[None, :-1]).logits[0]
        total += softdot.cross_entropy(logits, window[1:], reduction="sum").item()
    return math.exp(total / (len(tokens) - 1))


def tokens_a_second(model: Any, prompt: Tensor) -> tuple[float, float]:
    """While reading a prompt, and while decoding from its first token: the best of three."""
    reading = decoding = math.inf
    for _ in range(3):
        start = time.perf_counter()
        model(prompt[None], logits_to_keep=1).logits.sum().item()
        middle, cache, token = time.perf_counter(), None, prompt[None, :1]
        for _ in range(DECODED):
            output = model(token, cache=cache, use_cache=True)
            cache, token = output.cache, output.logits.argmax(-1)
        token.item()
        reading = min(reading, middle - start)
        decoding = min(decoding, time.perf_counter() - middle)
    return len(prompt) / reading, DECODED / decoding


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", help="of all that is not quantised")
    parser.add_argument("--activations", help="mxint8 quantises a prompt's activations too")
    args = parser.parse_args()
    try:
        text = args.text.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.text}: {error}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer.encode(text, verbose=False), device=device)
    if len(tokens) < 2:
        parser.error(f"{args.text} has fewer than two tokens")

    torch.set_grad_enabled(False)
    where = {"dtype": args.dtype, "device_map": device}
    print(f"{'weights':12}{'MB':>7}{'perplexity':>12}{'prompt/s':>10}{'decoded/s':>11}")
    for format in None, *args.formats:
        model = (
            softdot.hf.from_pretrained(args.model, format, activations=args.activations, **where)
            if format
            else AutoModelForCausalLM.from_pretrained(args.model, **where)
        )
        reading, decoding = tokens_a_second(model, tokens[:WINDOW])
        print(
            f"{format or args.dtype:12}{model.get_memory_footprint() / 1e6:7.0f}"
            f"{perplexity(model, tokens):12.2f}{reading:10.0f}{decoding:11.1f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
