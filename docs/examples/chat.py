"""Chats with a quantised language model. Each line of the input is one message."""

import argparse
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, TextStreamer

import softdot.hf


@torch.no_grad()
def continue_text(model: Any, tokens: Tensor, limit: int, **settings: Any) -> Iterator[Tensor]:
    """Yields tokens of shape [1]. The position counts the steps, so no random number repeats."""
    cache, start = None, tokens.shape[1]
    for step in range(start, start + limit):
        output = model(tokens, cache=cache, use_cache=True, logits_to_keep=1)
        drawn = softdot.sample(output.logits[:, -1], step=step, **settings).tokens
        yield drawn
        tokens, cache = drawn[:, None], output.cache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="mxint8", help="such as mxfp4, nvfp4 or fp8")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--temperature", type=float, default=0.6)
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = softdot.hf.from_pretrained(args.model, args.format, device_map=device)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    ends = torch.tensor(model.generation_config.eos_token_id, device=device)
    settings = {"seed": args.seed, "temperature": args.temperature, "top_p": 0.9}
    messages = []
    print("Type a message, or Ctrl-D to end.", file=sys.stderr)
    for line in filter(str.strip, sys.stdin):
        messages.append({"role": "user", "content": line.strip()})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        answer, streamer = [], TextStreamer(tokenizer, skip_special_tokens=True)
        for token in continue_text(model, prompt.input_ids.to(device), args.tokens, **settings):
            if torch.isin(token, ends):
                break
            answer.append(int(token))
            streamer.put(token.cpu())
        streamer.end()
        messages.append({"role": "assistant", "content": tokenizer.decode(answer)})


if __name__ == "__main__":
    main()
