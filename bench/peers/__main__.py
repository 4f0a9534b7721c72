"""Times softdot beside a ceiling and each peer that is installed, in one process."""

import argparse
import importlib.metadata
import multiprocessing
import shlex
import sys
from pathlib import Path

import torch

import softdot
from softdot import _native

from . import report, suites
from .measure import BACKENDS, measure, precompile
from .timing import host_seconds

PRECOMPILE_SECONDS = 150  # what is left after that compiles when its turn comes
PACKAGES = {
    "cuda": ["triton", "nvidia-cudnn-cu13", "quack-kernels", "humming-kernels"],
    "cpu": ["numpy", "onnxruntime"],
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.peers", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", help=f"of {', '.join(suites.GPU)}; default all")
    has_gpu = torch.cuda.is_available() and len(softdot.devices()) > 1
    add("--backend", choices=BACKENDS, default="cuda" if has_gpu else "cpu")
    names = "; ".join(f"{device}: {', '.join(module.PEERS)}" for device, module in BACKENDS.items())
    add(
        "--peers",
        type=lambda text: text.split(",") if text else [],
        help=f"with commas; default all ({names})",
    )
    add("--match", default="", help="only problems whose name contains this")
    add(
        "--neighbours",
        type=positive,
        metavar="N",
        help="in place of each problem, time N random shapes within a quarter of it",
    )
    add("--seed", type=int, default=0, help="of those shapes; default 0")
    add(
        "--compile-every",
        type=positive,
        default=1,
        metavar="N",
        help="in suites of over 5 problems, run the slow torch.compile on every Nth only",
    )
    add("--jobs", type=positive, default=1, help="processes that compile the GPU peers beforehand")
    add("--repeats", type=positive, help="default 15 on a GPU, 7 on a CPU")
    add("--out", type=Path, default=Path("build/peers"), help="folder for the JSON and the plots")
    add(
        "--report",
        type=Path,
        nargs="+",
        metavar="PAGE JSON",
        help="time nothing: rewrite a Markdown page from JSON files",
    )
    args = parser.parse_args()

    known = suites.GPU if args.backend == "cuda" else suites.CPU
    peers = list(BACKENDS[args.backend].PEERS)
    args.suites, args.peers = (
        args.suites or list(known),
        peers if args.peers is None else args.peers,
    )
    for kind, given, valid in (("suite", args.suites, known), ("peer", args.peers, peers)):
        if wrong := [name for name in given if name not in valid]:
            parser.error(f"{args.backend} has no {kind} {wrong[0]}; choose from {', '.join(valid)}")
    if args.backend == "cuda" and not has_gpu:
        parser.error("PyTorch or softdot finds no GPU")
    if args.report and (len(args.report) < 2 or args.report[0].suffix != ".md"):
        parser.error("--report takes a .md page and then at least one JSON file")
    args.work = [
        (
            suite,
            timed,
            [
                name
                for name in args.peers
                if name != "torch.compile"
                or len(known[suite]) <= 5
                or index % args.compile_every == 0
            ],
        )
        for suite in dict.fromkeys(args.suites)
        for index, problem in enumerate(known[suite])
        if args.match in str(problem)
        for timed in (
            suites.neighbours(problem, args.neighbours, args.seed) if args.neighbours else [problem]
        )
    ]
    if not args.work:
        parser.error(f"no problem's name contains {args.match!r}")
    return args


def versions(backend: str) -> dict[str, str]:
    found = {"softdot": softdot.__version__, "torch": str(torch.__version__)}
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return found | {name: installed[name] for name in PACKAGES[backend] if name in installed}


def command() -> str:
    """The command line without --out: figures get published, and a folder is one machine's."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--out")
    return shlex.join(["python", "-m", "bench.peers", *parser.parse_known_args()[1]])


def benchmark(args: argparse.Namespace) -> None:
    gpu = args.backend == "cuda"
    device, threads = _native.describe(0 if gpu else -1)
    if not gpu:
        torch.set_num_threads(threads)
    if gpu and args.jobs > 1:
        print(f"compiling peers in {args.jobs} processes", flush=True)
        with multiprocessing.get_context("spawn").Pool(args.jobs) as pool:
            work = [(problem, peers) for _, problem, peers in args.work]
            pool.starmap_async(precompile, work, chunksize=1).wait(PRECOMPILE_SECONDS)

    run: report.Record = {
        "peers_format": report.FORMAT,
        "backend": args.backend,
        "device": device,
        "versions": versions(args.backend),
        "command": command(),
        "results": [],
    }
    if gpu:
        run["host_seconds"] = host_seconds()
    print(f"{device}\nsoftdot's time, then each ratio of the ceiling's time to a contender's")
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / f"{args.backend}.json"
    for done, (suite, problem, peers) in enumerate(args.work):
        row = measure(problem, args.backend, peers, args.repeats or (15 if gpu else 7))
        run["results"].append({"suite": suite} | row)
        report.save(run, path)
        print(f"[{done + 1}/{len(args.work)}] {report.line(row)}", flush=True)
    absent = {
        name
        for row in run["results"]
        for name, why in row["failures"].items()
        if why == "not installed"
    }
    if absent:
        print("not installed:", ", ".join(sorted(absent)))
    print("wrote", path, *report.plot_all(run, args.out).values())


def main() -> None:
    args = parse()
    if not args.report:
        benchmark(args)
        return
    try:
        runs = [report.load(path) for path in args.report[1:]]
        report.write_page(args.report[0], sorted(runs, key=lambda run: run["backend"] == "cpu"))
    except (OSError, ValueError) as error:
        sys.exit(f"bench.peers: {error}")


if __name__ == "__main__":
    main()
