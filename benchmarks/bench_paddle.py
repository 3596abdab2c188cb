"""Paddle's benchmarks, in dygraph on the CPU. Its own AMP does nothing there, so its recipe is float32."""

import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import paddle
from paddle import nn

from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge.backend import Array
from harness import (
    Contender,
    Row,
    bert_shapes,
    interleaved,
    load_memory,
    peak_of,
    random_arrays,
    require_same_weights,
    resident,
)

paddle.set_device("cpu")
LR, SCALE = 1e-4, 1024.0


def parameter_list(start: Sequence[Array]) -> Any:
    """Weights whose gradients are given."""
    model = nn.ParameterList([paddle.create_parameter(a.shape, "float32", is_bias=True) for a in start])
    for parameter, array in zip(model, start, strict=True):
        parameter.set_value(array)
    return model


class Given(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, *weights: Any, gradients: Any) -> Any:
        ctx.gradients = gradients()
        return paddle.zeros([])

    @staticmethod
    def backward(ctx: Any, scale: Any) -> tuple[Any, ...]:
        return tuple(gradient.scale(scale.item()) for gradient in ctx.gradients)


def loss_of(model: Any, gradients: Sequence[Any]) -> Any:
    return Given.apply(*model, gradients=lambda: gradients)  # A list would count as inputs.


def ours(
    model: Any, gradients: Sequence[Any], optimizer: Any, **settings: Any
) -> tuple[Contender, MixedPrecision]:
    amp = MixedPrecision(
        model, optimizer, Policy("float16", loss_scale=DynamicScale(SCALE), clip_norm=1, **settings)
    )
    return Contender(amp.update, lambda: amp.backward(loss_of(model, gradients))), amp


def their_update(model: Any) -> Any:
    optimizer = paddle.optimizer.AdamW(
        LR, parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1)
    )

    def run() -> None:
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)

    return run


def data(shapes: Sequence[tuple[int, ...]]) -> tuple[list[Array], list[Any]]:
    gradients = [paddle.to_tensor(array) for array in random_arrays(shapes, 2**-6, seed=1)]
    return random_arrays(shapes, 2**-5, seed=0), gradients


def update() -> Iterator[Row]:
    start, gradients = data(bert_shapes(768, 2, 8000))
    plain, own = parameter_list(start), parameter_list(start)
    runs = {
        "": ours(parameter_list(start), gradients, optim.AdamW(LR)),
        ", O2": ours(parameter_list(start), gradients, optim.AdamW(LR), level="O2"),
        ", Paddle's AdamW": ours(own, gradients, paddle.optimizer.AdamW(LR, parameters=own.parameters())),
    }
    theirs = Contender(their_update(plain), lambda: loss_of(plain, gradients).backward())
    times = interleaved({"theirs": theirs} | {name: run[0] for name, run in runs.items()}, 9)
    for name, (_, amp) in runs.items():
        what = f"update, 21M parameters{name}"
        require_same_weights(what, start, list(amp.master_weights().values()), [w.numpy() for w in plain])
        yield Row(
            what, "float32 AdamW, ClipGradByGlobalNorm", times[name], times["theirs"], None if name else 1
        )


def step() -> Iterator[Row]:
    """Two BERT-base layers on 512 tokens."""
    paddle.seed(0)
    x, target = paddle.randn([4, 128, 768]), paddle.randn([4, 128, 768])

    def net() -> Any:
        paddle.seed(1)
        return nn.Sequential(*[nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu") for _ in range(2)])

    def with_ampbridge(dtype: str, **settings: Any) -> Contender:
        model = net()
        scale = DynamicScale(SCALE) if dtype == "float16" else "auto"
        amp = MixedPrecision(model, optim.AdamW(LR), Policy(dtype, loss_scale=scale, clip_norm=1, **settings))

        def run() -> None:
            if not amp.step(lambda: nn.functional.mse_loss(model(x), target)).applied:
                raise SystemExit(f"A {dtype} step was skipped, so its time would leave out the update.")

        return Contender(run)

    plain = net()
    finish = their_update(plain)

    def with_paddle() -> None:
        nn.functional.mse_loss(plain(x), target).backward()
        finish()

    halves = {f"{d} {o}": with_ampbridge(d, level=o) for d in ("float16", "bfloat16") for o in ("O1", "O2")}
    others = {"float32": Contender(with_paddle), "exact": with_ampbridge("float16", arithmetic="exact")}
    times = interleaved(halves | others, 3, warm_up=0)  # The median drops the first, slower turn.
    for name in halves:
        yield Row(f"step, {name}", "float32", times[name], times["float32"], 1.6)
    yield Row("step, exact", "float32", times["exact"], times["float32"], 4)


def fp8() -> Iterator[Row]:
    """One BERT-base layer on 512 tokens, in CPU time."""
    paddle.seed(0)
    x, target = paddle.randn([4, 128, 768]), paddle.randn([4, 128, 768])

    def contender(mode: str, recipe: str | None) -> Contender:
        model = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu")
        amp = MixedPrecision(model, optim.AdamW(LR), Policy("bfloat16", fp8=recipe))
        step = amp.compile(lambda x, target: nn.functional.mse_loss(model(x), target), mode)
        return Contender(lambda: float(step(x, target).loss))

    for mode in ("dygraph", "to_static"):
        runs = {str(recipe): contender(mode, recipe) for recipe in (None, "tensorwise", "rowwise", "mx")}
        times = interleaved(runs, 3, warm_up=1, clock=time.process_time)
        for recipe in list(runs)[1:]:
            yield Row(f"{mode} step, fp8 {recipe}", "bfloat16", times[recipe], times["None"], 2)


def _without_masters(model: Any, gradients: Sequence[Any], rounding: str | None) -> Contender:
    """With bfloat16 moments. Without a `rounding`, it has masters and float32 moments."""
    settings: dict[str, Any] = {"master_weights": False, "rounding": rounding} if rounding else {}
    optimizer = optim.AdamW(LR, moments="bfloat16" if rounding else "float32")
    amp = MixedPrecision(model, optimizer, Policy("bfloat16", level="O2", clip_norm=1, **settings))
    return Contender(amp.update, lambda: amp.backward(loss_of(model, gradients)))


def rounding() -> Iterator[Row]:
    """Updates without masters: their CPU time, and their bytes per parameter by Paddle's own count."""
    start, gradients = data(bert_shapes(768, 2, 8000))
    count, runs, held = sum(array.size for array in start), {}, {}
    for name in (None, "kahan", "stochastic"):
        before = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
        runs[str(name)] = run = _without_masters(parameter_list(start), gradients, name)
        run.prepare()
        held[str(name)] = (paddle.base.core.host_memory_stat_current_value("Allocated", 0) - before) / count
        run.run()
    times = interleaved(runs, 3, warm_up=0, clock=time.process_time)
    for name in ("kahan", "stochastic"):
        yield Row(f"update, 21M parameters, {name}", "with masters", times[name], times["None"])
        yield Row(f"held, {name}", "with masters", [held[name]], [held["None"]], 1, "B")
        if Path("/proc/self/clear_refs").exists():
            runs[name].prepare()
            peak = peak_of(runs[name].run) / count
            yield Row(f"update's temporaries, {name}", "the model in float32", [peak], [4], 1, "B")


def _tiny_layers(count: int) -> tuple[Any, Callable[[], Any]]:
    """A model so small that Python sets the pace."""
    paddle.seed(0)
    model = nn.Sequential(*[nn.TransformerEncoderLayer(32, 2, 64, 0.0, "gelu") for _ in range(count)])
    x, target = paddle.randn([2, 8, 32]), paddle.randn([2, 8, 32])
    return model, lambda: nn.functional.mse_loss(model(x), target)


def _policy(dtype: str, level: str = "O1") -> Policy:
    scale = DynamicScale(SCALE) if dtype == "float16" else "auto"
    return Policy(dtype, level=level, loss_scale=scale, clip_norm=1)


def host() -> Iterator[Row]:
    """A whole step of 12 tiny layers. Each run has a turn of its own, as a backward pass heeds all other runs."""
    plain, plain_loss = _tiny_layers(12)
    finish = their_update(plain)

    def with_paddle() -> None:
        plain_loss().backward()
        finish()

    def beside_paddle(policy: Policy) -> dict[str, list[float]]:
        model, loss_fn = _tiny_layers(12)
        amp = MixedPrecision(model, optim.AdamW(LR), policy)
        return interleaved(
            {"ours": Contender(lambda: amp.step(loss_fn)), "theirs": Contender(with_paddle)}, 40
        )

    for dtype, level in [("float32", "O1"), *itertools.product(("float16", "bfloat16"), ("O1", "O2"))]:
        gc.collect()
        times, target = beside_paddle(_policy(dtype, level)), 1.15 if dtype == "float32" else 2.5
        yield Row(f"tiny step, {dtype} {level}", "float32", times["ours"], times["theirs"], target)


def _held_for_backward() -> Row:
    """By Paddle's own count, for 16 dense layers."""
    model = nn.Sequential(*[make() for make in (lambda: nn.Linear(256, 256), nn.ReLU) * 16])
    x, held = paddle.randn([4096, 256]), []

    def loss_fn() -> Any:
        before = paddle.base.core.host_memory_stat_current_value("Allocated", 0)
        loss = model(x).mean()
        held.append((paddle.base.core.host_memory_stat_current_value("Allocated", 0) - before) / 2**20)
        return loss

    loss_fn()
    MixedPrecision(model, optim.AdamW(LR), _policy("float16", "O2")).step(loss_fn)
    return Row("held for the backward pass, float16 O2", "float32", held[1:], held[:1], 1.1, "MiB")


def _loading() -> list[Row]:
    start, gradients = data(bert_shapes(768, 2, 8000))
    contender, amp = ours(parameter_list(start), gradients, optim.AdamW(LR))
    interleaved({"first": contender}, 1, warm_up=0)
    return load_memory("load", amp)


def _first_compilation(policy: Policy, tensors: int) -> float:
    model = nn.Sequential(*[nn.Linear(8, 8) for _ in range(tensors // 2)])
    step = MixedPrecision(model, optim.AdamW(LR), policy).compile(lambda x: model(x).mean())
    return interleaved({"first": Contender(lambda: step(paddle.ones([4, 8])))}, 1, warm_up=0)["first"][0]


def memory() -> Iterator[Row]:
    """Bytes per parameter, by Linux's count of the process's memory. Paddle stores no half weights on a CPU."""
    yield _held_for_backward()
    if not Path("/proc/self/clear_refs").exists():
        return
    start, gradients = data([(2**19,), (8,)])
    interleaved({"first use of everything": ours(parameter_list(start), gradients, optim.AdamW(LR))[0]}, 1)
    start, gradients = data(bert_shapes(768, 2, 8000))
    count = sum(array.size for array in start)
    cases: dict[str, tuple[dict[str, Any], int]] = {
        "O1": ({}, 16),
        "O2": ({"level": "O2"}, 16),
        "O2, accumulating": ({"level": "O2", "accumulate": 2}, 20),
    }
    for name, (settings, allowed) in cases.items():
        before = resident("RssAnon")
        contender = ours(parameter_list(start), gradients, optim.AdamW(LR), **settings)[0]
        interleaved({name: contender}, 1, warm_up=0)
        contender.prepare()
        held = resident("RssAnon") - before
        peak = peak_of(contender.run)
        # To a quarter of a byte, since the count includes the allocator's slack.
        yield Row(f"held, {name}", "the allowance", [round(4 * held / count) / 4], [allowed], 1, "B")
        yield Row(f"update's temporaries, {name}", "the model in float32", [peak / count], [4], 1, "B")
        del contender
    yield from _loading()


def scaling() -> Iterator[Row]:
    """The target allows a fifth for noise."""
    cases = {
        "parameters": ([(2**18,)] * 20, [(10 * 2**18,)] * 20),
        "tensors": ([(64,)] * 100, [(64,)] * 1000),
    }
    for name, pair in cases.items():
        runs = [
            ours(parameter_list(start), gradients, optim.AdamW(LR))[0] for start, gradients in map(data, pair)
        ]
        times = interleaved(dict(zip(("once", "tenfold"), runs, strict=True)), 5)
        yield Row(f"update, ten times the {name}", "once", times["tenfold"], times["once"], 12)
    start, gradients = data([(64,)] * 4)
    history = interleaved({"steps": ours(parameter_list(start), gradients, optim.AdamW(LR))[0]}, 1000)[
        "steps"
    ]
    yield Row("1000 updates", "the first 100", [sum(history)], [sum(history[:100])], 12)
    _first_compilation(_policy("float32"), 2)  # Paddle loads its compiler.
    for dtype, level in (("float32", "O1"), ("bfloat16", "O1"), ("float16", "O2")):
        once, tenfold = ([_first_compilation(_policy(dtype, level), count)] for count in (10, 100))
        yield Row(f"first to_static step, {dtype} {level}, 100 tensors", "10 tensors", tenfold, once, 10)


PARTS = {
    "update": update,
    "step": step,
    "fp8": fp8,
    "rounding": rounding,
    "host": host,
    "memory": memory,
    "scaling": scaling,
}
