"""The manual's code, and what needs real models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import softdot

DOCS = Path(__file__).parents[2] / "docs"
downloads = pytest.mark.skipif(
    os.environ.get("SOFTDOT_TEST_MODELS") != "1", reason="SOFTDOT_TEST_MODELS is not 1"
)


def blocks_of(page, language="python"):
    blocks = re.findall(rf"```{language}\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.S)
    assert blocks
    return blocks


def run(blocks, /, **given):
    """`given` has the names that a page takes for granted. Returns all that it defines too."""
    names = {"softdot": softdot, "np": np} | given
    exec("\n".join(blocks), names)
    return names


@pytest.mark.parametrize(
    "page", ["loss", "sampling", "experts", pytest.param("models", marks=downloads)]
)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks_of(page)), {})


def test_the_readme_shows_single_steps():
    assert run(blocks_of("../README")[1:])["tokens"].shape == (4,)


@downloads
def test_the_readme_gives_its_models_size():
    block = blocks_of("../README")[0]
    assert f"# {run([block])['model'].get_memory_footprint() / 1e6:.0f} MB" in block


def test_the_page_on_python(device):
    stored = softdot.quantize(torch.randn(4, 16, 64), "mxfp4")
    x, down, up = (torch.randn(shape, device=device) for shape in ((5, 64), (2, 64), (16, 2)))
    frozen = stored[3].to(device)
    names = run(
        [block.replace('"cuda"', repr(device)) for block in blocks_of("python")],
        blocks=stored.data.unflatten(-1, (-1, 16)),
        scales=stored.scales,
        x=x,
        table=frozen,
        token_ids=[7, 0],
        frozen=frozen,
        lora_down=down,
        lora_up=up,
    )
    values = frozen.dequantize()
    np.testing.assert_allclose(names["probabilities"].sum(-1), 1, rtol=1e-4)
    assert torch.equal(names["embeddings"], values[[7, 0]].bfloat16())
    torch.testing.assert_close(names["y"], x @ (values + up @ down).T, rtol=0, atol=1e-3)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_the_recipes(one_rank):
    logits, allowed = torch.randn(2, 50), torch.arange(50) % 3 > 0
    names = run(
        blocks_of("recipes")[:-1],
        q=torch.randn(2, 3, 4, 8),
        k=torch.randn(2, 3, 6, 8),
        head_size=8,
        position_bias=torch.randn(3, 4, 6),
        is_token=torch.ones(2, 6, dtype=torch.bool),
        sinks=torch.randn(3),
        logits=logits,
        temperature=0.5,
        allowed=allowed,
        own_logits=logits,
        tensor_parallel_group=one_rank,
    )
    assert not names["weights"].triu(3).any()
    exact = (2 * logits).masked_fill(~allowed, -torch.inf).softmax(-1)
    torch.testing.assert_close(names["probabilities"], exact)
    torch.testing.assert_close(names["log_p"], logits.log_softmax(-1))
    names = run(blocks_of("recipes")[-1:], own_logits=logits.numpy(), gather=lambda x: x)
    np.testing.assert_allclose(names["own_probabilities"], logits.softmax(-1), rtol=1e-5)
    np.testing.assert_allclose(names["logsumexp"], logits.logsumexp(-1), rtol=1e-5)


def test_the_page_on_checkpoints(tmp_path):
    gguf = pytest.importorskip("gguf")
    q = softdot.quantize(torch.randn(2, 8, 64).numpy(), "mxfp4", layout="gguf")
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "gpt-oss")
    writer.add_tensor("blk.0.ffn_up_exps.weight", q.data, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    names = run(blocks_of("checkpoints"), gguf=gguf, path=tmp_path / "model.gguf")
    assert np.array_equal(names["experts"].dequantize(), q.dequantize())


def test_the_readme_shows_the_c_program_that_ctest_runs():
    assert blocks_of("../README", "c") == [(DOCS / "examples/next_token.c").read_text("utf-8")]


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
