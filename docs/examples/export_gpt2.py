"""Writes GPT-2's output weights, and its hidden states for some prompts, for lm_head.c.

Needs torch and transformers. Each STEM.f32 holds rows of 768 native floats, and STEM.txt has a
line that names each row.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

PROMPTS = [
    "The capital of France is",
    "Monday, Tuesday, Wednesday,",
    "To be or not to",
    "She opened the door and saw a",
]


def write_rows(stem: Path, rows: torch.Tensor, names: list[str]) -> None:
    rows.detach().float().numpy().tofile(stem.with_suffix(".f32"))
    stem.with_suffix(".txt").write_text("".join(json.dumps(name) + "\n" for name in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    args = parser.parse_args()
    if not all(args.prompts):
        parser.error("a prompt must not be empty")

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModel.from_pretrained(args.model).eval()
    weights = model.get_input_embeddings().weight  # GPT-2 uses them for its output too
    if weights.shape[1] != 768:
        parser.error(f"{args.model} has width {weights.shape[1]}, but lm_head.c expects 768")
    with torch.no_grad():
        hidden = [
            model(**tokenizer(prompt, return_tensors="pt")).last_hidden_state[0, -1]
            for prompt in args.prompts
        ]

    args.folder.mkdir(parents=True, exist_ok=True)
    words = [str(tokenizer.decode([index])) for index in range(len(weights))]
    write_rows(args.folder / "weights", weights, words)
    write_rows(args.folder / "hidden", torch.stack(hidden), args.prompts)


if __name__ == "__main__":
    main()
