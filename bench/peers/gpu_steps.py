"""Other formats, experts, the loss and the sampler on a GPU, beside ceilings and other libraries.

Run it as `python -m bench.peers.gpu_steps`. Each listed problem is followed by random neighbours,
whose sizes are within a quarter of its own. A row gives softdot's time, and then each other
contender's time over ours. In brackets are the error against float64, and the most memory in use
beyond the result, which for a linear loss includes the weight's gradient.
"""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

import softdot

from . import gpu_formats
from .data import Run, relative_error
from .gpu import humming_product
from .model_steps import with_gradients
from .step import BF16, FILTERS, SAMPLED, Problem, Step, chosen, name_of, parse
from .timing import race

TOLERANCE = 3e-2


def reader(x: Tensor) -> Run:
    from .triton_kernels import read

    words = x.view(-1)[: x.numel() // 4 * 4].view(torch.int32)
    return lambda: read[(-(-len(words) // 4096),)](words, len(words), 4096)


def in_turn(*runs: Run) -> Run:
    return lambda: [run() for run in runs][-1]


# ---- Experts ----


def expert_weights(count: int, n: int, k: int) -> softdot.MXTensor[Tensor]:
    return softdot.quantize(torch.randn(count, n, k, dtype=BF16) / k**0.5, "mxfp4")


def route(count: int, top: int, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, indices, and where each expert's rows end once they are sorted."""
    weights, indices = softdot.top_k_softmax(torch.randn(tokens, count), top)
    return weights, indices, indices.flatten().bincount(minlength=count).cumsum(0).int()


def grouped(count: int, top: int, n: int, k: int, skewed: bool, tokens: int) -> Step:
    """If it is `skewed`, half of all rows go to the last expert."""
    q, offsets = expert_weights(count, n, k), route(count, top, tokens)[2]
    a = torch.randn(tokens * top, k, dtype=BF16)
    if skewed:
        offsets[:-1] //= 2
    decoded, out = q.dequantize(BF16), torch.empty(len(a), n, dtype=BF16)
    groups = torch.bucketize(torch.arange(min(len(a), SAMPLED)), offsets, right=True).tolist()

    def humming() -> Run:
        return humming_product(a, q, out, functional.pad(offsets, (1, 0)).long())

    return Step(
        lambda: softdot.scaled_dot(a, q, offsets=offsets, out=out),
        torch.stack([decoded[g].double() @ a[i].double() for i, g in enumerate(groups)]),
        {},
        {"Humming": humming, "grouped_mm": lambda: lambda: grouped_mm(a, decoded, offsets)},
    )


def grouped_mm(a: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return functional.grouped_mm(a, weights.mT, offs=offsets)


def experts(count: int, top: int, hidden: int, inner: int, backward: bool, tokens: int) -> Step:
    """Going backward only the gradient of x is timed, with PyTorch's activations already saved."""
    ours = expert_weights(count, 2 * inner, hidden), expert_weights(count, hidden, inner)
    gate_up, down = (q.dequantize(BF16) for q in ours)
    x, dy = torch.randn(2, tokens, hidden, dtype=BF16)
    x.requires_grad_(backward)
    weights, indices, offsets = route(count, top, tokens)

    def in_torch() -> Tensor:
        order = indices.flatten().argsort(stable=True)
        gate, up = grouped_mm(x[order // top], gate_up, offsets).chunk(2, -1)
        slots = grouped_mm(functional.silu(gate) * up, down, offsets)[order.argsort()]
        return (slots.view(tokens, top, hidden) * weights[..., None].to(BF16)).sum(1)

    def timed(layer: Callable[[], Tensor]) -> Run:
        if not backward:
            return layer
        y = layer()
        return lambda: torch.autograd.grad(y, x, dy, retain_graph=True)[0]

    def products() -> Run:
        inputs = [torch.randn(tokens * top, k, dtype=BF16) for k in (hidden, inner)]
        calls = zip(inputs, ours, strict=True)
        return in_turn(*(functools.partial(softdot.scaled_dot, *c, offsets=offsets) for c in calls))

    return Step(
        timed(lambda: softdot.experts(x, indices, weights, *ours)),
        timed(in_torch)()[:SAMPLED].double(),
        {} if backward else {"our two products": products},
        {"grouped_mm": lambda: timed(in_torch)},
    )


def router(rows: int, count: int) -> Step:
    x = torch.randn(rows, count)
    return Step(
        lambda: softdot.top_k_softmax(x, 8).weights,
        x[:SAMPLED].double().topk(8).values.softmax(-1),
        {},
        {"PyTorch": lambda: lambda: x.topk(8).values.softmax(-1)},
    )


# ---- The loss ----


def torch_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), targets, reduction="none")


def torch_linear_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return torch_loss(hidden @ weight.T, targets)


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)


def losses_or_gradient(both: bool, targets: Tensor, *leaves: Tensor) -> Callable[..., Run]:
    def run_of(losses: Callable[..., Tensor]) -> Run:
        if both:
            return with_gradients(lambda *own: losses(*own, targets).sum(), *leaves)
        return lambda: losses(*leaves, targets)

    return run_of


def loss(kind: str, rows: int, classes: int) -> Step:
    x, targets = torch.randn(rows, classes, dtype=BF16), torch.randint(classes, (rows,))
    run_of = losses_or_gradient(kind == "both", targets, x)
    if kind == "entropy":
        log_p = x[:SAMPLED].double().log_softmax(-1)
        return Step(
            lambda: softdot.log_probs(x, targets, entropy=True).entropy,
            -(log_p * log_p.exp()).sum(-1),
            {"read": lambda: reader(x)},
            {},
        )

    def liger() -> Run:
        from liger_kernel.ops import LigerCrossEntropyFunction as Loss

        own = losses_or_gradient(kind == "both", targets, x.detach().clone())  # it overwrites them
        return own(lambda x, t: Loss.apply(x, t, None, -100, 0.0, 0.0, "none")[0])

    def read_and_copy() -> Run:
        return in_turn(reader(x.detach()), functools.partial(torch.empty_like(x).copy_, x.detach()))

    sample = losses_or_gradient(kind == "both", targets[:SAMPLED], x[:SAMPLED].double())
    return Step(
        run_of(functools.partial(softdot.cross_entropy, reduction="none")),
        sample(functools.partial(functional.cross_entropy, reduction="none"))(),
        {"read and copy": read_and_copy} if kind == "both" else {"read": lambda: reader(x)},
        {"torch.compile": lambda: run_of(compiled(torch_loss)), "Liger": liger},
    )


def linear_loss(kind: str, ignored: float, rows: int, k: int, classes: int) -> Step:
    hidden = torch.randn(rows, k // 64 * 64, dtype=BF16)
    weight = torch.randn(classes, hidden.shape[1], dtype=BF16) / k**0.5
    targets = torch.randint(classes, (rows,)).masked_fill(torch.rand(rows) < ignored, -100)
    both = kind == "both"
    sample = losses_or_gradient(both, targets[:SAMPLED], hidden[:SAMPLED].double(), weight.double())
    exact = sample(lambda h, w, t: functional.cross_entropy(h @ w.T, t, reduction="none"))()
    run_of = losses_or_gradient(both, targets, hidden, weight)

    def products() -> Run:
        h, w = hidden.detach(), weight.detach()[: classes // 8 * 8]
        logits = h @ w.T
        runs = [lambda: torch.mm(h, w.T, out=logits), lambda: logits @ w, lambda: logits.T @ h]
        return in_turn(*runs[: 3 if both else 1])

    def liger() -> Run:
        from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction as Loss

        reduction = "sum" if both else "none"
        return run_of(lambda *given: Loss.apply(*given, None, None, -100, 0.0, 0.0, reduction)[0])

    def cut() -> Run:
        from cut_cross_entropy import linear_cross_entropy

        return run_of(functools.partial(linear_cross_entropy, reduction="none"))

    return Step(
        run_of(functools.partial(softdot.linear_cross_entropy, reduction="none")),
        exact,
        {"three products" if both else "one product": products},
        {
            "torch.compile": lambda: run_of(compiled(torch_linear_loss)),
            "Liger": liger,
            "cut-cross-entropy": cut,
        },
    )


# ---- Sampling ----


def sample(
    dtype: torch.dtype, kind: str, top_k: int, top_p: float, rows: int, classes: int
) -> Step:
    x = 3 * torch.randn(rows, classes)
    peaked = x.scatter(1, torch.randint(classes, (rows, 5)), 22 + x[:, :5])
    x = {"normal": x, "peaked": peaked, "tied": x.round().clamp(max=6), "equal": 0 * x}[kind]
    x = x.to(dtype)

    def flashinfer() -> Run:
        from flashinfer import sampling

        if top_k:
            return lambda: sampling.top_k_top_p_sampling_from_logits(x, top_k, top_p)
        if top_p < 1:
            return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(x), top_p)
        return lambda: sampling.sampling_from_logits(x)

    def in_torch() -> Tensor:
        values, indices = x.topk(top_k)
        p = values.float().softmax(-1)
        kept = p * (p.cumsum(-1) - p < top_p)
        return indices.gather(-1, (kept / torch.empty_like(p).exponential_()).argmax(-1, True))

    return Step(
        lambda: softdot.sample(x, 1, top_k=top_k, top_p=top_p).tokens,
        None,
        {"read": lambda: reader(x)},
        {"FlashInfer": flashinfer} | ({"PyTorch": lambda: in_torch} if top_k else {}),
    )


TOKENS = 1, 16, 128, 1024, 8192
LAYERS = (32, 4, 2880, 2880), (128, 8, 2048, 768)  # experts, top, hidden, inner
LOGITS = (8192, 32768), (8192, 50257), (8192, 128256), (4096, 262144)
HEADS = (8192, 4096, 128256), (8192, 2304, 256000)
ROWS = (BF16, "normal"), *((torch.float32, kind) for kind in ("peaked", "tied", "equal"))

SUITES: dict[str, list[Problem]] = gpu_formats.SUITES | {
    "grouped": [
        (grouped, (count, top, 2 * inner, hidden, skewed), (tokens,))
        for count, top, hidden, inner in LAYERS
        for skewed in (False, True)
        for tokens in TOKENS
    ],
    "experts": [(experts, (*layer, False), (tokens,)) for layer in LAYERS for tokens in TOKENS],
    "experts_dx": [(experts, (*layer, True), (n,)) for layer in LAYERS for n in TOKENS[3:]],
    "router": [(router, (), (rows, 128)) for rows in (1, 128, 8192)],
    "loss": [(loss, (kind,), s) for s in LOGITS for kind in ("forward", "entropy", "both")],
    "linear_loss": [(linear_loss, (kind, 0), s) for s in HEADS for kind in ("forward", "both")],
    "ignored_rows": [(linear_loss, ("both", 0.75), HEADS[0])],
    "many_tokens": [(linear_loss, ("both", 0), (81920, *HEADS[0][1:]))],
    "sample": [
        *(
            (sample, (torch.float32, "normal", *f), (rows, 151936))
            for f in FILTERS
            for rows in (1, 16, 64, 256, 1024)
        ),
        *((sample, (*r, *f), (n, 151936)) for r in ROWS for f in FILTERS[1:] for n in (1, 256)),
    ],
}


def checked(name: str, run: Run, exact: Tensor | None) -> str:
    """Gives the error and the memory, which leaves out what a call returns."""
    result = run()
    if exact is None:
        return ""
    error = relative_error(result.detach()[: len(exact)], exact.detach())
    if not error <= TOLERANCE:
        raise SystemExit(f"{name} is wrong by {error:.3g}")
    torch.cuda.reset_peak_memory_stats()
    _held = run()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return f" ({error:.0e}, {extra >> 20} MiB)"


def report(problem: Problem, wanted: list[str] | None, repeats: int) -> None:
    function, kept, sizes = problem
    step = function(*kept, *sizes)
    runs = {name: make() for name, make in step.ceilings.items()}
    notes = dict.fromkeys(runs, "")
    for name, make in step.peers.items():
        try:
            if wanted is None or name in wanted:
                runs[name] = make()
                notes[name] = checked(name, runs[name], step.exact)
        except ModuleNotFoundError:
            runs.pop(name, None)
    own_note = checked("softdot", step.ours, step.exact)
    own, *others = race([step.ours, *runs.values()], "cuda", repeats)
    cells = [f"{name} {s / own:.2f}{notes[name]}" for name, s in zip(runs, others, strict=True)]
    print(f"{name_of(problem)}: {own * 1e6:.1f} µs{own_note}", *cells, sep="; ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=lambda text: text.split(","), help="with commas")
    args = parse(parser, SUITES)
    if not torch.cuda.is_available() or len(softdot.devices()) < 2:
        parser.error("PyTorch or softdot finds no GPU")
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}, seed {args.seed}")
    for problem in chosen(SUITES, args):
        report(problem, args.peers, args.repeats)


if __name__ == "__main__":
    main()
