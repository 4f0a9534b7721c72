"""gpt-oss-20b's shape with random weights, beside transformers on the same weights decoded to bf16.

Run it as `python -m bench.peers.whole_model`, on a GPU with 80 GB. It needs transformers and peft.
Both models use transformers' eager attention, since its other kinds download or compile kernels.
"""

import argparse
import copy
import json
import random
import statistics
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from transformers.cache_utils import Cache, StaticLayer

import softdot.hf
import softdot.nn

from .step import BF16

SHAPE = {"num_hidden_layers": 24, "num_local_experts": 32}  # the rest is transformers' default
TOLERANCE = 0.1  # of the logits' relative difference; each layer adds bf16's rounding errors
Call = Callable[[], Tensor]


def copy_sharing(model: Any, shared: Iterable[Tensor]) -> Any:
    return copy.deepcopy(model, {id(x): x for x in shared})


def random_model(shape: dict[str, Any], device: str) -> Any:
    config = transformers.AutoConfig.for_model("gpt_oss", **shape)
    config.initializer_range = config.hidden_size**-0.5
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=BF16, attn_implementation="eager", experts_implementation="grouped_mm"
        )
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(x, std=0.1)
    return model.eval().requires_grad_(False)


def quantized(theirs: Any, format: str | None) -> Any:
    """Makes the model that `from_pretrained` would, and writes its decoded weights to `theirs`."""
    ours = copy_sharing(theirs, (x for x in theirs.parameters() if x.ndim == 3))
    softdot.nn.quantize_(ours, "mxfp4", skip="self_attn", vocabulary_format=None)
    if format:
        softdot.nn.quantize_(ours, format)
    for name, weight in ours.named_modules():
        if isinstance(weight, softdot.nn.Weight):
            values = weight.tensor.dequantize(BF16)
            if values.ndim == 3:
                name, values = f"{name}_proj", values.mT
            theirs.get_parameter(name).copy_(values)
    return ours


def contenders(ours: Any, theirs: Any, *implementations: str) -> dict[str, Any]:
    peers = {name: copy_sharing(theirs, theirs.parameters()) for name in implementations}
    for name, peer in peers.items():
        peer.set_experts_implementation(name)
    return {"softdot": ours} | peers


def difference(ours: Any, theirs: Any, tokens: Tensor) -> float:
    """Ours takes their routing. Otherwise rounding would send some tokens to other experts."""
    routes = []
    with ExitStack() as hooks:
        for own, other in zip(ours.model.layers, theirs.model.layers, strict=True):
            hooks.push(other.mlp.router.register_forward_hook(lambda m, x, y: routes.append(y)))
            hooks.push(own.mlp.router.register_forward_hook(lambda m, x, y: routes.pop(0)))
        exact, found = (model(tokens).logits.float() for model in (theirs, ours))
    return float((found - exact).norm() / exact.norm())


def reading(model: Any, prompt: Tensor) -> Call:
    return lambda: model(prompt, logits_to_keep=1).logits


def decoding(model: Any, prompt: Tensor) -> Call:
    """Each call decodes one more token greedily, and returns its logits."""
    output = model(prompt, logits_to_keep=1)

    def step() -> Tensor:
        nonlocal output
        output = model(output.logits.argmax(-1), cache=output.cache)
        logits: Tensor = output.logits
        return logits

    return step


def static_decoding(model: Any, prompt: Tensor, steps: int) -> Call:
    """The same with all of its state on the device. transformers' sliding cache counts on the host,
    so here every layer keeps all the keys, and a mask makes the window."""
    places = torch.arange(prompt.shape[1] + steps, device=prompt.device)
    cache = Cache(layers=[StaticLayer(len(places)) for _ in model.model.layers])
    windows = {"full_attention": len(places), "sliding_attention": model.config.sliding_window}

    def forward(tokens: Tensor, positions: Tensor) -> Tensor:
        age = (positions[..., None] - places)[:, None]
        masks = {
            name: torch.zeros_like(age, dtype=BF16).masked_fill((age < 0) | (age >= n), -torch.inf)
            for name, n in windows.items()
        }
        logits: Tensor = model(tokens, masks, positions, cache=cache, logits_to_keep=1).logits
        return logits

    token = forward(prompt, places[None, :-steps]).argmax(-1)
    position = torch.full_like(token, prompt.shape[1])

    def step() -> Tensor:
        logits = forward(token, position)
        token.copy_(logits.argmax(-1))
        position.add_(1)
        return logits

    return step


def captured(step: Call) -> Call:
    """Takes one step first, which loads the kernels."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay(owner: Call = step) -> Tensor:  # the graph uses tensors that `step` keeps alive
        graph.replay()
        return logits

    return replay


def report(work: str, tokens: int, calls: dict[str, Call], repeats: int) -> None:
    """Medians of interleaved calls, after one that warms up. The host's time counts too."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + repeats):
        for name, call in calls.items():
            start = time.perf_counter()
            logit = call()[0, 0, 0].cpu()
            times[name].append(time.perf_counter() - start)
            if not logit.isfinite():
                raise SystemExit(f"{work}: {name} gives a logit of {logit}")
    rates = {name: tokens / statistics.median(own[1:]) for name, own in times.items()}
    listed = ", ".join(f"{name} {rate:.1f}" for name, rate in rates.items())
    ratio = rates.pop("softdot") / max(rates.values())
    print(f"{work:28} {ratio:5.2f}  {listed}", flush=True)


@torch.enable_grad()
def lora_step(ours: Any, tokens: Tensor) -> float:
    """Returns the loss."""
    model = softdot.hf.fuse_loss(copy_sharing(ours, [*ours.parameters(), *ours.buffers()]))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad])
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    return float(loss.detach())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--shape", type=json.loads, default={}, help="GptOssConfig fields, as JSON")
    parser.add_argument("--format", help="also quantises the attention and the vocabulary")
    parser.add_argument("--prompt", type=int, default=2048, help="tokens")
    parser.add_argument("--context", type=int, default=32, help="tokens before the decoded ones")
    parser.add_argument("--decoded", type=int, default=32, help="tokens")
    parser.add_argument("--trained", type=int, default=1024, help="tokens")
    parser.add_argument("--repeats", type=int, default=3, help="of each prompt")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    gpu = args.device == "cuda"
    if gpu and not (torch.cuda.is_available() and len(softdot.devices()) > 1):
        parser.error("PyTorch or softdot finds no GPU; try --device=cpu with a small --shape")
    torch.manual_seed(args.seed)
    where = torch.cuda.get_device_name() if gpu else "the CPU"
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (softdot, torch, transformers))
    print(f"gpt-oss with random weights, seed {args.seed}, on {where}; {versions}", flush=True)

    theirs = random_model(SHAPE | args.shape, args.device)
    their_bytes = torch.cuda.memory_allocated() if gpu else theirs.get_memory_footprint()
    ours = quantized(theirs, args.format)
    own_bytes = torch.cuda.memory_allocated() - their_bytes if gpu else ours.get_memory_footprint()
    print(f"loaded: {own_bytes / 1e9:.2f} GB, and {their_bytes / 1e9:.2f} in bf16", flush=True)

    def text(length: int) -> Tensor:
        return torch.randint(theirs.config.vocab_size, (1, length), device=args.device)

    context = text(args.context)
    errors = [difference(ours, theirs, tokens) for tokens in (context, context[:, :1])]
    print(f"logits differ by {errors[0]:.3g}, and by {errors[1]:.3g} for one token", flush=True)

    print("our speed over that of transformers' best experts, and tokens a second", flush=True)
    # batched_mm copies the experts of each token, which a long prompt has no room for.
    models = contenders(ours, theirs, "grouped_mm", "eager")
    for share in 1, random.Random(args.seed).uniform(0.75, 1.25):
        prompt = text(round(share * args.prompt))
        calls = {name: reading(model, prompt) for name, model in models.items()}
        report(f"a prompt of {prompt.shape[1]}", prompt.shape[1], calls, args.repeats)

    models = contenders(ours, theirs, "grouped_mm", "batched_mm")

    def decode(work: str, start: Callable[[Any], Call]) -> None:
        report(work, 1, {name: start(model) for name, model in models.items()}, args.decoded)

    decode("decoding", lambda model: decoding(model, context))

    if gpu:
        torch.cuda.reset_peak_memory_stats()
    loss = lora_step(ours, text(args.trained))
    peak = f", peak {(torch.cuda.max_memory_allocated() - their_bytes) / 1e9:.2f} GB" if gpu else ""
    print(f"a LoRA step on {args.trained} tokens: loss {loss:.2f}{peak}", flush=True)

    work, prepare = ("from a CUDA graph", captured) if gpu else ("with a static cache", lambda x: x)
    decode(f"decoding {work}", lambda m: prepare(static_decoding(m, context, args.decoded + 2)))
    if not all(error <= TOLERANCE for error in errors):
        raise SystemExit(f"the logits differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
