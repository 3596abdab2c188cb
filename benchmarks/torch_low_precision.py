"""PyTorch's benchmarks of the roundings and of FP8. `bench_torch` has them among its parts."""

import copy
import importlib.util
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import bench_torch
from ampbridge import MixedPrecision, Policy, optim
from harness import Contender, Row, bert_shapes, interleaved, require_same_weights

_ADAMW: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.01}


def _clock() -> Any:
    return time.process_time if bench_torch.DEVICE.type == "cpu" else time.perf_counter


def _their_adamw(rounding: str, parameters: list[nn.Parameter]) -> Any:
    if rounding == "kahan":
        import optimi

        return optimi.AdamW(parameters, **_ADAMW)
    from torchao.optim import _AdamW

    return _AdamW(parameters, bf16_stochastic_round=True, **_ADAMW)


def roundings() -> Iterator[Row]:
    """Ours also takes the gradients' norm, to look for an overflow. torchao compiles its update."""
    start, gradients = bench_torch.data(bert_shapes(768, 2, 8000))
    for rounding, package in (("kahan", "optimi"), ("stochastic", "torchao")):
        if importlib.util.find_spec(package) is None:
            print(f"{package} is not installed, so {rounding} rounding is not timed.", file=sys.stderr)
            continue
        model, other = bench_torch.Bag(start), bench_torch.Bag(start).bfloat16()
        policy = Policy("bfloat16", level="O2", master_weights=False, rounding=rounding)
        amp = MixedPrecision(model, optim.AdamW(moments="bfloat16", **_ADAMW), policy)
        optimizer, given = _their_adamw(rounding, list(other)), bench_torch.Given.apply

        def ours(amp: MixedPrecision = amp, model: Any = model, given: Any = given) -> None:
            amp.backward(given(gradients, *model))

        def theirs(other: Any = other, given: Any = given) -> None:
            other.zero_grad()
            given(gradients, *other).backward()

        pair = {"ours": (amp.update, ours), "theirs": (optimizer.step, theirs)}
        contenders = {name: Contender(*map(bench_torch.waited, works)) for name, works in pair.items()}
        times = interleaved(contenders, 11, clock=_clock())
        require_same_weights(rounding, start, list(amp.master_weights().values()), other.float().arrays(), 0.05)
        yield Row(f"update, {rounding}, bfloat16 moments", f"{package}'s AdamW", times["ours"], times["theirs"], 1)


def fp8() -> Iterator[Row]:
    """Two BERT-base layers on 512 tokens."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True) for _ in range(2)]
    net = nn.Sequential(*layers).to(bench_torch.DEVICE)
    x, target = torch.randn(2, 4, 128, 768, device=bench_torch.DEVICE)

    def contender(recipe: str | None) -> Contender:
        model = copy.deepcopy(net)
        amp = MixedPrecision(model, optim.AdamW(1e-4), Policy("bfloat16", clip_norm=1, fp8=recipe))
        return Contender(bench_torch.waited(lambda: amp.step(lambda: nn.functional.mse_loss(model(x), target))))

    recipes = ("tensorwise", "rowwise", "mx")
    times = interleaved({str(recipe): contender(recipe) for recipe in (None, *recipes)}, 5, 1, _clock())
    for recipe in recipes:
        yield Row(f"step, FP8 {recipe}", "our bfloat16 step", times[recipe], times["None"], 2)
