"""PyTorch's benchmarks, on CUDA where there is one."""

import copy
import gc
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._inductor.utils import fresh_inductor_cache

from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge.backend import Array
from ampbridge_torch import devices
from ampbridge_torch.devices import default_device, has_half_kernels
from harness import Contender, Row, bert_shapes, interleaved, load_memory, random_arrays, require_same_weights

DEVICE = default_device()
LR, SCALE = 1e-4, 1024.0


def waited(work: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    return run


class Bag(nn.ParameterList):
    """Weights whose gradients are given."""

    def __init__(self, start: Sequence[Array]) -> None:
        super().__init__([torch.tensor(array, device=DEVICE) for array in start])

    def arrays(self) -> list[Array]:
        return [parameter.detach().cpu().numpy() for parameter in self]


class Given(torch.autograd.Function):
    """Gives each weight a gradient of its own type, as a real backward pass does: float32 at O2 too."""

    @staticmethod
    def forward(ctx: Any, gradients: Sequence[torch.Tensor], *weights: torch.Tensor) -> torch.Tensor:
        ctx.gradients, ctx.types = gradients, [weight.dtype for weight in weights]
        return torch.zeros((), device=DEVICE)

    @staticmethod
    def backward(ctx: Any, scale: torch.Tensor) -> tuple[Any, ...]:
        return None, *((g * scale).to(dtype) for g, dtype in zip(ctx.gradients, ctx.types, strict=True))


def ours(
    model: Bag, gradients: Sequence[torch.Tensor], optimizer: Any, **settings: Any
) -> tuple[Contender, MixedPrecision]:
    amp = MixedPrecision(
        model, optimizer, Policy("float16", loss_scale=DynamicScale(SCALE), clip_norm=1, **settings)
    )
    return Contender(waited(amp.update), waited(lambda: amp.backward(Given.apply(gradients, *model)))), amp


def theirs(
    model: Bag, gradients: Sequence[torch.Tensor], *, fused: bool | None, way: str = "recipe"
) -> Contender:
    parameters = list(model)
    optimizer = torch.optim.AdamW(parameters, LR, fused=fused)
    scaler = torch.amp.GradScaler(DEVICE.type, SCALE)

    def recipe() -> None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()

    def floor() -> None:
        """The least that clipping can add to the kernel: one read, and no check, scale or report."""
        vectors = [parameter.grad.view(-1) for parameter in parameters]
        norm = torch.stack([torch.dot(vector, vector) for vector in vectors]).sum().sqrt()
        optimizer.grad_scale = norm.clamp(min=SCALE)
        optimizer.step()

    work = {"recipe": recipe, "floor": floor, "bare": optimizer.step}[way]

    def run() -> None:
        work()
        optimizer.zero_grad()

    return Contender(
        waited(run), waited(lambda: scaler.scale(Given.apply(gradients, *parameters)).backward())
    )


def data(shapes: Sequence[tuple[int, ...]]) -> tuple[list[Array], list[torch.Tensor]]:
    gradients = [torch.tensor(array, device=DEVICE) for array in random_arrays(shapes, 2**-6, seed=1)]
    return random_arrays(shapes, 2**-5, seed=0), gradients


def update() -> Iterator[Row]:
    for size, shapes, rounds in (
        ("BERT-base", bert_shapes(768, 12, 30522), 21),
        ("tiny", bert_shapes(64, 12, 1000), 200),
    ):
        start, gradients = data(shapes)
        models = {
            name: Bag(start) for name in ("default", "fused", "bare", "floor", "O1", "O2", "own", "own O2")
        }
        own = {name: torch.optim.AdamW(models[name], LR, fused=True) for name in ("own", "own O2")}
        runs = {
            "O1": ours(models["O1"], gradients, optim.AdamW(LR)),
            "O2": ours(models["O2"], gradients, optim.AdamW(LR), level="O2"),
            "own": ours(models["own"], gradients, own["own"]),
            "own O2": ours(models["own O2"], gradients, own["own O2"], level="O2"),
        }
        contenders = {
            "default": theirs(models["default"], gradients, fused=None),
            "fused": theirs(models["fused"], gradients, fused=True),
            "bare": theirs(models["bare"], gradients, fused=True, way="bare"),
            "floor": theirs(models["floor"], gradients, fused=True, way="floor"),
        }
        times = interleaved(contenders | {name: run[0] for name, run in runs.items()}, rounds)
        for name, (_, amp) in runs.items():
            require_same_weights(name, start, list(amp.master_weights().values()), models["default"].arrays())
        for name in ("fused", "floor"):
            require_same_weights(name, start, models[name].arrays(), models["default"].arrays())
        what, fused = f"update, {size}", "GradScaler, clip, fused AdamW"
        if size != "tiny":
            yield Row(what, "GradScaler, clip, default AdamW", times["O1"], times["default"], 1 / 4)
            yield Row(what, "the bare fused kernel", times["O1"], times["bare"], 1.3)
            yield Row(what, "torch.dot and that kernel, by hand", times["O1"], times["floor"])
        yield Row(what, fused, times["O1"], times["fused"], 1 if size == "tiny" else 1 / 1.5)
        yield Row(f"{what}, O2", fused, times["O2"], times["fused"])
        yield Row(
            f"{what}, O2", "our update at O1", times["O2"], times["O1"], None if size == "tiny" else 1.1
        )
        yield Row(f"{what}, torch's fused AdamW", fused, times["own"], times["fused"])
        yield Row(f"{what}, torch's fused AdamW, O2", fused, times["own O2"], times["fused"])


def step() -> Iterator[Row]:
    """Two BERT-base layers on 512 tokens. torch's own recipe is GradScaler, clipping and fused AdamW."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True) for _ in range(2)]
    net, (x, target) = nn.Sequential(*layers).to(DEVICE), torch.randn(2, 4, 128, 768, device=DEVICE)

    def with_ampbridge(dtype: str, **settings: Any) -> Contender:
        model = copy.deepcopy(net)
        amp = MixedPrecision(model, optim.AdamW(LR), Policy(dtype, clip_norm=1, **settings))
        return Contender(waited(lambda: amp.step(lambda: nn.functional.mse_loss(model(x), target))))

    def with_torch(dtype: torch.dtype | None) -> Contender:
        model = copy.deepcopy(net)
        optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
        scaler = torch.amp.GradScaler(DEVICE.type, enabled=dtype == torch.float16)

        def run() -> None:
            with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
                loss = nn.functional.mse_loss(model(x), target)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        return Contender(waited(run))

    halves = ("float16", "bfloat16")
    contenders = {"float32": with_torch(None), "exact": with_ampbridge("float16", arithmetic="exact")}
    contenders |= {f"{d} {level}": with_ampbridge(d, level=level) for d in halves for level in ("O1", "O2")}
    times = interleaved(contenders, 11)
    for dtype in halves:
        for level in ("O1", "O2"):
            yield Row(f"step, {dtype} {level}", "float32", times[f"{dtype} {level}"], times["float32"], 1.6)
        pair = {"ours": contenders[f"{dtype} O1"], "theirs": with_torch(getattr(torch, dtype))}
        # With the instructions both run the same products, and telling them apart takes many turns. Without,
        # torch's own step takes many seconds.
        race = interleaved(pair, 100) if has_half_kernels(DEVICE, dtype) else interleaved(pair, 1, warm_up=0)
        yield Row(f"step, {dtype} O1", "torch.autocast", race["ours"], race["theirs"], 1)
    yield Row("step, exact", "float32", times["exact"], times["float32"], 4)


_ADAMW: dict[str, Any] = {"lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.01}
_CLOCK = time.process_time if DEVICE.type == "cpu" else time.perf_counter


def _their_adamw(rounding: str, parameters: list[nn.Parameter]) -> Any:
    if rounding == "kahan":
        import optimi

        return optimi.AdamW(parameters, **_ADAMW)
    from torchao.optim import _AdamW

    return _AdamW(parameters, bf16_stochastic_round=True, **_ADAMW)


def roundings() -> Iterator[Row]:
    """Ours also takes the gradients' norm, to look for an overflow. torchao compiles its update."""
    start, gradients = data(bert_shapes(768, 2, 8000))
    for rounding, package in (("kahan", "optimi"), ("stochastic", "torchao")):
        if importlib.util.find_spec(package) is None:
            print(f"{package} is not installed, so {rounding} rounding is not timed.", file=sys.stderr)
            continue
        model, other = Bag(start), Bag(start).bfloat16()
        policy = Policy("bfloat16", level="O2", master_weights=False, rounding=rounding)
        amp = MixedPrecision(model, optim.AdamW(moments="bfloat16", **_ADAMW), policy)
        optimizer, given = _their_adamw(rounding, list(other)), Given.apply

        def ours(amp: MixedPrecision = amp, model: Any = model, given: Any = given) -> None:
            amp.backward(given(gradients, *model))

        def theirs(other: Any = other, given: Any = given) -> None:
            other.zero_grad()
            given(gradients, *other).backward()

        pair: dict[str, Any] = {"ours": (amp.update, ours), "theirs": (optimizer.step, theirs)}
        contenders = {name: Contender(*map(waited, works)) for name, works in pair.items()}
        times = interleaved(contenders, 11, clock=_CLOCK)
        require_same_weights(
            rounding, start, list(amp.master_weights().values()), other.float().arrays(), 0.05
        )
        yield Row(
            f"update, {rounding}, bfloat16 moments", f"{package}'s AdamW", times["ours"], times["theirs"], 1
        )


def fp8() -> Iterator[Row]:
    """Two BERT-base layers on 512 tokens."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True) for _ in range(2)]
    net = nn.Sequential(*layers).to(DEVICE)
    x, target = torch.randn(2, 4, 128, 768, device=DEVICE)

    def contender(recipe: str | None) -> Contender:
        model = copy.deepcopy(net)
        amp = MixedPrecision(model, optim.AdamW(1e-4), Policy("bfloat16", clip_norm=1, fp8=recipe))
        return Contender(waited(lambda: amp.step(lambda: nn.functional.mse_loss(model(x), target))))

    recipes = ("tensorwise", "rowwise", "mx")
    times = interleaved({str(recipe): contender(recipe) for recipe in (None, *recipes)}, 5, 1, _CLOCK)
    for recipe in recipes:
        yield Row(f"step, FP8 {recipe}", "our bfloat16 step", times[recipe], times["None"], 2)


def _tiny_layers(count: int) -> tuple[nn.Module, Callable[[nn.Module], torch.Tensor]]:
    """A model so small that the host sets the pace, as it does for most models on a fast GPU."""
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu", batch_first=True) for _ in range(count)]
    x, target = torch.randn(2, 2, 8, 32, device=DEVICE)
    return nn.Sequential(*layers).to(DEVICE), lambda model: nn.functional.mse_loss(model(x), target)


def _tiny_recipe(*, compiled: bool) -> Callable[[], None]:
    """torch's own step in bfloat16. Compiled, it has one graph for each pass and one for the update."""
    model, loss_fn = _tiny_layers(12)
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, LR, fused=True)

    def forward() -> torch.Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return loss_fn(model)

    def finish() -> None:
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    if compiled:
        forward = torch.compile(forward)

    def run() -> None:
        forward().backward()
        finish()
        optimizer.zero_grad()

    return waited(run)


def _tiny_step(level: str, mode: str, layers: int = 12) -> Callable[[], None]:
    model, loss_fn = _tiny_layers(layers)
    amp = MixedPrecision(model, optim.AdamW(LR), Policy("bfloat16", level=level, clip_norm=1))
    return waited(amp.compile(lambda: loss_fn(model), mode))


def _tiny_rows(mode: str, targets: dict[str, float | None], path: str = "") -> Iterator[Row]:
    steps = {level: _tiny_step(level, mode) for level in targets}
    steps["theirs"] = _tiny_recipe(compiled=mode == "compile")
    times = interleaved({name: Contender(run) for name, run in steps.items()}, 300, warm_up=5)
    for level, target in targets.items():
        what = f"tiny step, {mode}, bfloat16 {level}{path}"
        yield Row(what, "autocast, clip, fused AdamW", times[level], times["theirs"], target)


def host() -> Iterator[Row]:
    """A whole step of 12 tiny layers. A CPU is told which instructions it has, so that any can take both paths."""

    def claiming(present: bool) -> AbstractContextManager[object]:
        return mock.patch.object(devices, "cpu_capabilities", return_value={"avx512_bf16": present})

    with claiming(True):
        yield from _tiny_rows("eager", {"O1": 1.05, "O2": 1.15})
        yield from _tiny_rows("compile", {"O1": 1.0, "O2": 1.0})
    if DEVICE.type == "cpu":
        with claiming(False):
            yield from _tiny_rows("eager", {"O1": None, "O2": None}, ", emulated")


def _bytes_held() -> int:
    gc.collect()
    tensors = (thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor))
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def memory() -> Iterator[Row]:
    """Bytes per parameter: every live tensor just before the update, and the most allocated during it."""
    start, gradients = data(bert_shapes(768, 4, 8000))
    count = sum(array.size for array in start)
    without_masters = {"level": "O2", "master_weights": False}
    cases: dict[str, tuple[dict[str, Any], float]] = {
        "O1": ({}, 16),
        "O2": ({"level": "O2"}, 16),
        "O2 without masters": (without_masters, 12),
        "O2, kahan, bfloat16 moments": ({**without_masters, "rounding": "kahan"}, 10.1),
        "O2, stochastic, bfloat16 moments": ({**without_masters, "rounding": "stochastic"}, 8.1),
        "O2, a half model": ({"level": "O2"}, 16),
        "O2, accumulating": ({"level": "O2", "accumulate": 2}, 20),
        "O2, torch's fused AdamW": ({"level": "O2"}, 16),
    }
    for name, (settings, allowed) in cases.items():
        before = _bytes_held()
        model = Bag(start).half() if "half model" in name else Bag(start)
        neutral = optim.AdamW(LR, moments="bfloat16" if "moments" in name else "float32")
        optimizer = torch.optim.AdamW(model, LR, fused=True) if "torch's" in name else neutral
        contender, amp = ours(model, gradients, optimizer, **settings)
        interleaved({name: contender}, 1, warm_up=0)
        # The profiler reports a tensor's release only if it saw it made, so it covers the backward pass too.
        with torch.profiler.profile(profile_memory=True) as profile:
            contender.prepare()
            held = round((_bytes_held() - before) / count, 2)
            with torch.profiler.record_function("update"):
                pass  # Only a mark: a span would take every release inside it for its own.
            contender.run()
        began = next(event.time_range.start for event in profile.events() if event.name == "update")
        level = peak = 0
        for event in sorted(profile.events(), key=lambda event: event.time_range.start):
            if event.time_range.start > began:
                level += event.self_cpu_memory_usage + event.self_device_memory_usage
                peak = max(peak, level)
        yield Row(f"held, {name}", "the allowance", [held], [allowed], 1, "B")
        yield Row(f"update's temporaries, {name}", "the model in float32", [peak / count], [4], 1, "B")
        if name == "O2" or "torch's" in name:
            yield from load_memory(f"load, {name}", amp)
        del contender, amp, model, optimizer, neutral


def _first_compilation(tensors: int) -> float:
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2))).to(DEVICE)
    amp = MixedPrecision(model, optim.AdamW(LR), Policy("bfloat16", clip_norm=1))
    step, x = amp.compile(lambda x: model(x).float().square().mean()), torch.randn(4, 8, device=DEVICE)
    with fresh_inductor_cache():
        began = time.perf_counter()
        step(x)
        return time.perf_counter() - began


def scaling() -> Iterator[Row]:
    """Both sizes are beyond the caches. The target allows a fifth for noise."""
    cases = {
        "parameters": ([(2**18,)] * 40, [(10 * 2**18,)] * 40),
        "tensors": ([(64,)] * 200, [(64,)] * 2000),
    }
    for name, pair in cases.items():
        runs = [ours(Bag(start), gradients, optim.AdamW(LR))[0] for start, gradients in map(data, pair)]
        times = interleaved(dict(zip(("once", "tenfold"), runs, strict=True)), 9)
        yield Row(f"update, ten times the {name}", "once", times["tenfold"], times["once"], 12)
    firsts = [_first_compilation(count) for count in (2, 20, 200)]  # The very first also starts the compiler.
    yield Row("first compilation, ten times the tensors", "once", firsts[2:], firsts[1:2], 10, "s")
    start, gradients = data([(64,)] * 20)
    history = interleaved({"steps": ours(Bag(start), gradients, optim.AdamW(LR))[0]}, 2000)["steps"]
    yield Row("2000 updates", "the first 200", [sum(history)], [sum(history[:200])], 12)


PARTS = {
    "update": update,
    "step": step,
    "rounding": roundings,
    "fp8": fp8,
    "host": host,
    "memory": memory,
    "scaling": scaling,
}
