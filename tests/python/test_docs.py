"""The manual's Python, and what needs real models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import softdot

DOCS = Path(__file__).parents[2] / "docs"
downloads = pytest.mark.skipif(
    os.environ.get("SOFTDOT_TEST_MODELS") != "1", reason="SOFTDOT_TEST_MODELS is not 1"
)


@pytest.mark.parametrize(
    "page", ["loss", "sampling", "experts", pytest.param("models", marks=downloads)]
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.S)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})


def example(name, *arguments, typed=""):
    command = [sys.executable, DOCS / "examples" / name, *arguments]
    return subprocess.run(
        command, input=typed, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text("A kernel reads each row once, and writes it once. " * 4)
    return tmp_path / "text"


@downloads
def test_chat():
    assert "Paris" in example("chat.py", "--tokens=12", typed="What is the capital of France?\n")


@downloads
def test_compare_formats(text):
    lines = example("compare_formats.py", text, "mxint8", "--model=openai-community/gpt2")
    (size, exact), (smaller, found) = (map(float, x.split()[1:3]) for x in lines.splitlines()[1:])
    assert smaller < 0.55 * size
    assert found == pytest.approx(exact, rel=0.1)


@downloads
@pytest.mark.parametrize("options", [[], ["--all"]])
def test_fine_tuning_learns(text, options):
    losses = re.findall(r"loss ([\d.]+)", example("fine_tune.py", text, "--steps=8", *options))
    assert float(losses[-1]) < 0.9 * float(losses[0])


@downloads
@pytest.mark.parametrize(
    ("k", "p", "least"), [(50, 1.0, 0), (0, 0.9, 0), (0, 1.0, 0.05), (40, 0.8, 0.02)]
)
def test_the_filters_keep_what_those_of_transformers_keep(device, k, p, least):
    import transformers as hf

    name = "openai-community/gpt2"
    tokens = hf.AutoTokenizer.from_pretrained(name)(
        "The train left the station at noon, and nobody on board knew that", return_tensors="pt"
    )
    with torch.no_grad():
        logits = hf.AutoModelForCausalLM.from_pretrained(name)(**tokens).logits[0].to(device)
    scores = logits.double() / 0.75
    for step in (
        hf.TopKLogitsWarper(k or logits.shape[-1]),
        hf.TopPLogitsWarper(p),
        hf.MinPLogitsWarper(least),
    ):
        scores = step(None, scores)
    drawn = softdot.sample(logits, seed=1, temperature=0.75, top_k=k, top_p=p, min_p=least)
    assert torch.equal(drawn.cutoff, logits.where(scores.isfinite(), torch.inf).amin(-1))
