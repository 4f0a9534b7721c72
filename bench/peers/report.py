"""Tables and plots, made from the JSON alone."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

from .suites import Problem

FORMAT = 1
MARKER = "<!-- The rest of this page is written by python -m bench.peers --report. -->"

Record = dict[str, Any]


def load(path: Path) -> Record:
    run = json.loads(path.read_text())
    if not isinstance(run, dict) or run.get("peers_format") != FORMAT:
        raise ValueError(f"{path} is not in format {FORMAT} of this benchmark")
    return run


def save(run: Record, path: Path) -> None:
    """A result a line. The file is whole at every moment, so a run can be cut short."""
    head = json.dumps({key: value for key, value in run.items() if key != "results"})
    rows = ",\n".join(json.dumps(row) for row in run["results"])
    partial = path.with_suffix(".partial")
    partial.write_text(f'{head[:-1]}, "results": [\n{rows}\n]}}\n')
    partial.replace(path)


def problem_of(row: Record) -> Problem:
    return Problem(**{field: row[field] for field in Problem.__dataclass_fields__ if field in row})


def ratios(row: Record) -> dict[str, float]:
    seconds = dict(row["seconds"])
    ceiling = seconds.pop(row["ceiling"])
    return {name: ceiling / own for name, own in seconds.items()}


def line(row: Record) -> str:
    scores = "  ".join(f"{name} {ratio:.2f}" for name, ratio in ratios(row).items())
    failures = "".join(
        f"\n    {name}: {why}" for name, why in row["failures"].items() if why != "not installed"
    )
    micros = row["seconds"]["softdot"] * 1e6
    return f"{problem_of(row)!s:44} {micros:10.1f} us  of {row['ceiling']}: {scores}{failures}"


def suites_of(run: Record) -> dict[str, list[Record]]:
    return {
        suite: list(rows)
        for suite, rows in itertools.groupby(run["results"], lambda row: row["suite"])
    }


def table(rows: list[Record]) -> list[str]:
    """Bold marks a peer that is more than 3% faster than softdot. Errors are in brackets."""
    names = list(dict.fromkeys(name for row in rows for name in ratios(row)))
    lines = [
        "| Problem | µs | " + " | ".join(names) + " |",
        "| --- |" + " ---: |" * (len(names) + 1),
    ]
    for row in rows:
        own = ratios(row)
        cells = [
            ("failed" if row["failures"].get(name, "not installed") != "not installed" else "")
            if name not in own
            else f"**{own[name]:.2f}**"
            if own[name] > 1.03 * own["softdot"]
            else f"{own[name]:.2f}"
            for name in names
        ]
        errors = row.get("errors", {})
        cells = [
            f"{cell} ({errors[name]:.0e})" if name in errors else cell
            for name, cell in zip(names, cells, strict=True)
        ]
        lines.append(
            f"| {problem_of(row)} | {row['seconds']['softdot'] * 1e6:.1f} | "
            + " | ".join(cells)
            + " |"
        )
    return lines


def plot(title: str, rows: list[Record], path: Path) -> bool:
    """Throughput against line length, in a panel for each series that has enough lengths."""
    series: dict[str, list[Record]] = {}
    for row in rows:
        if row["op"] in ("softmax", "backward"):
            width = f", axis 0 of {row['shape'][1]} columns" if row["axis"] == 0 else ""
            series.setdefault(f"{'log-' * row['log']}{row['op']} {row['dtype']}{width}", []).append(
                row
            )
    series = {name: own for name, own in series.items() if len(own) > 5}
    if not series:
        return False
    from matplotlib.figure import Figure

    across, down = min(len(series), 2), (len(series) + 1) // 2
    figure = Figure((10, 3.2 * down + 0.9), layout="constrained")
    names = list(dict.fromkeys(name for row in rows for name in row["seconds"]))
    colours = {
        "softdot": "C3",
        "PyTorch": "C0",
        "torch.compile": "C1",
        "cuDNN": "C2",
        "Triton": "C4",
        "unfused": "C7",
    }
    handles = {}
    for index, (heading, own) in enumerate(series.items()):
        axes = figure.add_subplot(
            down, across, index + 1, title=heading, xlabel="line length", ylabel="GB/s"
        )
        for name in names:
            if not any(name in r["seconds"] for r in own):
                continue
            # NaN breaks the line, which would otherwise suggest figures where there are none.
            points = [
                (r["shape"][r["axis"]], r["bytes"] / r["seconds"].get(name, math.nan) / 1e9)
                for r in own
            ]
            style: Record = {"color": colours.get(name, "C9"), "marker": ".", "linewidth": 1.2}
            if name == "softdot":
                style |= {"linewidth": 2.4, "zorder": 3}
            if name == own[0]["ceiling"]:
                style = {"color": "black", "linestyle": "--", "linewidth": 1, "zorder": 4}
            label = f"{name} (ceiling)" if name == own[0]["ceiling"] else name
            (handles[label],) = axes.plot(*zip(*points, strict=True), **style)
        if len(own) < 20:
            axes.set_xscale("log", base=2)
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    figure.suptitle(title)
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False
    )
    figure.savefig(path, dpi=90)
    return True


def plot_all(run: Record, folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = {suite: folder / f"{run['backend']}-{suite}.png" for suite in suites_of(run)}
    return {
        suite: paths[suite]
        for suite, rows in suites_of(run).items()
        if plot(run["device"].split(": ")[1].split(",")[0], rows, paths[suite])
    }


def section(run: Record, page: Path, plots: dict[str, Path]) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    lines = [
        "",
        f"## {run['device'].split(': ')[1]}",
        "",
        f"{versions}.",
        "",
        f"    {run['command']}",
    ]
    if host := run.get("host_seconds"):
        costs = " and ".join(
            f"{seconds * 1e6:.1f} µs for `{name}`" for name, seconds in host.items()
        )
        lines += ["", f"An eager call on a 4x64 tensor costs the host {costs}."]
    for suite, rows in suites_of(run).items():
        lines += ["", f"### `{suite}`, as a fraction of {rows[0]['ceiling']}", ""]
        if suite in plots:
            picture = plots[suite].resolve().relative_to(page.resolve().parent)
            lines += [
                f"![Throughput in the {suite} suite]({picture})",
                "",
                "<details><summary>Table</summary>",
                "",
            ]
        lines += table(rows) + ["", "</details>"] * (suite in plots)
    return lines


def write_page(page: Path, runs: list[Record]) -> None:
    """Keeps what stands before the marker. Plots go to a folder beside the page."""
    head = page.read_text().partition(MARKER)[0] if page.exists() else ""
    body = [
        line for run in runs for line in section(run, page, plot_all(run, page.parent / "figures"))
    ]
    page.write_text(head + "\n".join([MARKER, *body, ""]))
