"""The benchmark's command line, on its smallest problem."""

import json
import subprocess
import sys
from pathlib import Path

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
