"""The benchmarks' command lines, on their smallest problems."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

ROOT = Path(__file__).parents[2]


def peers(*args):
    command = [sys.executable, "-m", "bench.peers", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


def test_a_run_writes_json(tmp_path):
    done = peers(
        "outer",
        "--backend=cpu",
        "--match=4096x10 ",
        "--peers=PyTorch",
        "--repeats=1",
        "--out",
        tmp_path,
    )
    assert done.returncode == 0, done.stderr
    run = json.loads((tmp_path / "cpu.json").read_text())
    assert run["command"] == (
        "python -m bench.peers outer --backend=cpu '--match=4096x10 ' --peers=PyTorch --repeats=1"
    )
    (row,) = run["results"]
    assert set(row["seconds"]) == {"softdot", "copy", "PyTorch"}
    assert row["shape"] == [4096, 10]


def test_neighbours_follow_the_seed(tmp_path):
    def shapes(seed):
        only = "--match=1x5760x2880", "--peers=", "--repeats=1", "--neighbours=2", f"--seed={seed}"
        done = peers("dot", "--backend=cpu", *only, "--out", tmp_path)
        assert done.returncode == 0, done.stderr
        return [row["shape"] for row in json.loads((tmp_path / "cpu.json").read_text())["results"]]

    first, second = shapes(1)
    assert first != second
    for m, n, k in first, second:
        assert (m, n % 64, k % 64) == (1, 0, 0)
        assert (n, k) == pytest.approx((5760, 2880), rel=0.27)
    assert shapes(1) == [first, second] != shapes(2)


def test_the_published_page_follows_from_the_published_json(tmp_path):
    page, published = tmp_path / "peer-tables.md", (ROOT / "docs/peer-tables.md").read_text()
    page.write_text(published.replace("| softmax f32", "| stale"))
    done = peers("--report", page, *sorted(ROOT.glob("docs/figures/*.json")))
    assert done.returncode == 0, done.stderr
    assert page.read_text() == published


def test_json_of_the_first_release_opens(tmp_path):
    done = peers("--report", tmp_path / "page.md", ROOT / "tests/release/peers_1.json")
    assert done.returncode == 0, done.stderr
    page = (tmp_path / "page.md").read_text()
    assert "| softmax f32 8192x4096 | 11088.0 | 1.36 | 0.49 | 0.76 | 0.54 |" in page
    assert "| dot e4m3, e4m3 512x1024x512 | 4364.7 | 1.11 (1e-07) |" in page


def test_a_long_series_is_plotted(tmp_path):
    run = json.loads((ROOT / "docs/figures/cpu-avx2.json").read_text())
    run["results"] = [run["results"][0] | {"shape": [8192, 2**p]} for p in range(8, 14)]
    (tmp_path / "run.json").write_text(json.dumps(run))
    assert peers("--report", tmp_path / "page.md", tmp_path / "run.json").returncode == 0
    assert "(figures/cpu-rows.png)" in (tmp_path / "page.md").read_text()
    assert (tmp_path / "figures/cpu-rows.png").read_bytes().startswith(b"\x89PNG")


def test_an_unknown_suite_is_named():
    assert "has no suite columns" in peers("columns").stderr


def test_a_product_runs_beside_bf16_linear(tmp_path):
    only = "--match=int8, e2m1 16x5760x2880", "--peers=bf16-linear", "--repeats=1"
    done = peers("linear", "--backend=cpu", *only, "--out", tmp_path)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads((tmp_path / "cpu.json").read_text())["results"]
    assert set(row["seconds"]) == {"softdot", "sgemm", "bf16-linear"}
    assert row["kernel"].startswith("dot_")


TINY_GPT_OSS = {
    "num_hidden_layers": 2,
    "num_local_experts": 8,
    "hidden_size": 128,
    "intermediate_size": 96,
    "vocab_size": 300,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 8,
}


@pytest.fixture
def whole_model(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    torch.manual_seed(0)
    return importlib.import_module("bench.peers.whole_model")


def test_a_whole_model_reports_every_figure(device, whole_model, monkeypatch, capsys):
    sizes = "--prompt=40", "--context=12", "--decoded=2", "--trained=16", "--repeats=1"
    shape = f"--shape={json.dumps(TINY_GPT_OSS)}"
    monkeypatch.setattr(sys, "argv", ["whole_model", f"--device={device}", shape, *sizes])
    whole_model.main()
    printed = capsys.readouterr().out
    assert "random weights" in printed
    assert 0 < float(re.search(r"differ by (\S+),", printed)[1]) < 0.03
    timed = re.findall(r"^(a prompt|decoding).* softdot \S+ grouped_mm", printed, re.M)
    assert timed == ["a prompt", "a prompt", "decoding", "decoding"]
    assert 5 < float(re.search(r"LoRA.* loss ([\d.]+)", printed)[1]) < 8  # near log(300)


@pytest.mark.parametrize("format", [None, "mxint8"])
def test_the_timed_model_is_what_the_loader_makes(device, format, whole_model, tmp_path):
    import softdot.hf

    theirs = whole_model.random_model(TINY_GPT_OSS, device)
    theirs.save_pretrained(tmp_path)
    ours, path = whole_model.quantized(theirs, format), tmp_path / "model.safetensors"
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}
    for name in [name for name in tensors if name.endswith("_proj")]:
        q = ours.get_submodule(name.removesuffix("_proj")).tensor.to("cpu")
        tensors |= {f"{name}_blocks": q.data.unflatten(-1, (-1, 16)), f"{name}_scales": q.scales}
        del tensors[name]
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    loaded = softdot.hf.from_pretrained(tmp_path, format, device_map=device)
    torch.testing.assert_close(ours.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    tokens = torch.arange(12, device=device)[None]
    assert torch.equal(ours(tokens).logits, loaded(tokens).logits)


@torch.no_grad()
def test_the_static_cache_decodes_as_the_usual_one(device, whole_model):
    # With every expert chosen, rounding cannot change the routing.
    shape = TINY_GPT_OSS | {"num_experts_per_tok": 8}
    model = whole_model.quantized(whole_model.random_model(shape, device), None)
    prompt = torch.arange(6, device=device)[None]
    usual, static = (
        whole_model.decoding(model, prompt),
        whole_model.static_decoding(model, prompt, 6),
    )
    if device == "cuda":
        static = whole_model.captured(static)
        usual()
    for _ in range(5):  # past the end of the sliding window
        torch.testing.assert_close(static(), usual(), rtol=0, atol=0.1)
