"""Time a transformer's float16 step beside torch's recipe: autocast, GradScaler, clipping and fused AdamW.

Every contender first trains on the same batches, of which one overflows, and must agree with ampbridge's eager
step. A compiled contender has mode="reduce-overhead", so that check is also the one of CUDA graphs.
"""

import argparse
import copy
import functools
import gc
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn

from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge.backend import Array
from harness import Contender, interleaved, require_same_weights

SIZES = {"small": (4, 64, 4, 16, 2.0**10), "large": (4, 1536, 16, 512, 2.0**16)}
"""Layers, width, sequences in a batch, tokens in each, and a loss scale.

The host sets the pace of the small one. With more layers, compiling would take most of the time that there is.
"""
LR, STEPS, OVERFLOWING = 1e-4, 8, 5
THEIRS = "GradScaler"

Batch = tuple[torch.Tensor, ...]
Step = Callable[..., Callable[[], tuple[float, float]]]
"""It trains on a batch, and returns a function that reads the loss and the new scale from the device."""


def transformer(layers: int, width: int) -> Any:
    heads = max(width // 64, 2)
    layer = functools.partial(
        nn.TransformerEncoderLayer, width, heads, 4 * width, 0.0, "gelu", batch_first=True
    )
    return nn.Sequential(*(layer() for _ in range(layers)))


def batches(shape: tuple[int, ...]) -> list[Batch]:
    """The targets differ in size, so that a step which replays an old batch gives another loss."""
    found = []
    for index in range(STEPS):
        x, factor = torch.randn(shape).cuda(), 2.0**40 if index == OVERFLOWING else 1.0
        found.append((x, x.flip(-1) * (1 + index / 2), torch.tensor(factor).cuda()))
    return found


def loss_of(model: Any) -> Callable[..., torch.Tensor]:
    return lambda x, target, factor: nn.functional.mse_loss(model(x).float(), target) * factor


def with_ampbridge(level: str, model: Any, scale: float, compiler: str | None) -> Step:
    policy = Policy("float16", level=level, loss_scale=DynamicScale(scale), clip_norm=1.0)
    amp = MixedPrecision(model, optim.AdamW(LR, weight_decay=0.01), policy)
    run: Callable[..., Any] = functools.partial(amp.step, loss_of(model))
    if compiler is not None:
        run = amp.compile(loss_of(model), mode="reduce-overhead", backend=compiler)

    def step(*batch: torch.Tensor) -> Callable[[], tuple[float, float]]:
        report = run(*batch)
        return lambda: (float(report.loss), float(report.scale))

    return step


def with_torch(model: Any, scale: float, compiler: str | None) -> Step:
    parameters, loss_fn = list(model.parameters()), loss_of(model)
    optimizer = torch.optim.AdamW(parameters, LR, weight_decay=0.01, fused=True)
    scaler, one = torch.amp.GradScaler("cuda", scale), torch.ones(()).cuda()
    if compiler is not None:
        loss_fn = torch.compile(loss_fn, mode="reduce-overhead", backend=compiler)

    def step(*batch: torch.Tensor) -> Callable[[], tuple[float, float]]:
        if compiler is not None:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.float16):
            loss = loss_fn(*batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        # Two small launches. A CUDA graph overwrites its outputs, and asking for the scale would wait.
        kept = loss.detach().clone(), scaler.scale(one)
        return lambda: (float(kept[0]), float(kept[1]))

    return step


@dataclass
class Trial:
    step: Step
    losses: tuple[float, ...]
    scales: tuple[float, ...]
    weights: list[Array]
    peak: int
    """The most bytes allocated at once: weights, optimizer state, activations and gradients."""
    replays: int
    """How many CUDA graphs the last step launched."""


def weights_of(model: Any) -> list[Array]:
    return [parameter.detach().cpu().numpy() for parameter in model.parameters()]


def trial(make: Callable[[Any], Step], start: Any, data: list[Batch]) -> Trial:
    """The results are read at the end, so one that a later step has overwritten shows."""
    gc.collect()
    before, model = torch.cuda.memory_allocated(), copy.deepcopy(start).cuda()
    step = make(model)
    results = [step(*data[0])]
    torch.cuda.reset_peak_memory_stats()  # A compiler's trial runs are over, and its graph is yet to be captured.
    results += [step(*batch) for batch in data[1:-1]]
    graph = torch.cuda.CUDAGraph
    with mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay) as replay:
        results.append(step(*data[-1]))
    losses, scales = zip(*(read() for read in results), strict=True)
    peak = torch.cuda.max_memory_allocated() - before
    return Trial(step, losses, scales, weights_of(model), peak, replay.call_count)


def require_agreement(name: str, found: Trial, eager: Trial, start: Any, scale: float) -> None:
    scales = (scale,) * OVERFLOWING + (scale / 2,) * (STEPS - OVERFLOWING)
    if found.scales != scales:
        sys.exit(f"{name}: the loss scales are {found.scales}, where one overflow should give {scales}.")
    if not all(abs(a - b) <= 0.005 * b for a, b in zip(found.losses, eager.losses, strict=True)):
        sys.exit(f"{name}: the losses are {found.losses}, and the eager step's are {eager.losses}.")
    # Adam moves a weight whose gradient is rounding noise as far as any other. A step too few would give 0.15.
    require_same_weights(name, weights_of(start), found.weights, eager.weights, share=0.1)


def timed(step: Step, data: list[Batch]) -> Contender:
    """Several steps and then one wait, since in training the host runs ahead of the device."""

    def run() -> None:
        for batch in data[:OVERFLOWING]:
            step(*batch)
        torch.cuda.synchronize()

    return Contender(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--compiler", help="the backend of torch.compile; without one the steps are eager")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--ready", help="print this before timing, and wait for the input to be closed")
    options = parser.parse_args()
    layers, width, sequences, tokens, scale = SIZES[options.size]
    torch.manual_seed(0)
    start, data = transformer(layers, width), batches((sequences, tokens, width))
    makers: dict[str, Callable[..., Step]] = {THEIRS: with_torch}
    makers |= {f"ampbridge {level}": functools.partial(with_ampbridge, level) for level in ("O1", "O2")}

    # Being first, this run is also the one that pays for the workspaces of CUDA's libraries.
    eager = trial(functools.partial(with_ampbridge, "O1", scale=scale, compiler=None), start, data)
    trials = {}
    for name, make in makers.items():
        trials[name] = trial(functools.partial(make, scale=scale, compiler=options.compiler), start, data)
        require_agreement(name, trials[name], eager, start, scale)
    if options.ready:
        print(options.ready, flush=True)
        sys.stdin.read()
    times = interleaved({name: timed(found.step, data) for name, found in trials.items()}, options.rounds, 1)

    count = sum(parameter.numel() for parameter in start.parameters())
    print(f"{layers} layers of width {width}, {count / 1e6:.1f}M parameters, {sequences} x {tokens} tokens")
    print(f"{'':14}{'ms a step':>11}{'ratio':>7}{'peak MiB':>11}{'ratio':>7}{'CUDA graphs':>13}")
    medians = {name: statistics.median(times[name]) / OVERFLOWING for name in trials}
    for name, found in trials.items():
        speed = f"{medians[name]:11.2f}{medians[name] / medians[THEIRS]:7.2f}"
        memory = f"{found.peak / 2**20:11.1f}{found.peak / trials[THEIRS].peak:7.2f}"
        print(f"{name:14}{speed}{memory}{found.replays:13}")
    uncaptured = [name for name, found in trials.items() if not found.replays]
    if options.compiler == "inductor" and uncaptured:
        sys.exit(
            f"No CUDA graph was captured for {' or '.join(uncaptured)}, so nothing is known of its safety."
        )


if __name__ == "__main__":
    main()
