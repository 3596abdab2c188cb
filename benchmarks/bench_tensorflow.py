"""TensorFlow's benchmarks."""

import contextlib
import functools
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge.backend import Array
from ampbridge_tensorflow.devices import has_gpu, has_half_kernels
from ampbridge_tensorflow.private.compilers import uses_onednn
from ampbridge_tensorflow.testing import footprints
from harness import Contender, Row, bert_shapes, interleaved, load_memory, random_arrays, require_same_weights

LR, SCALE = 1e-4, 1024.0
DEVICE = "GPU:0" if has_gpu() else "CPU:0"
RECIPE = "LossScaleOptimizer, AdamW, global_clipnorm"


class Size(NamedTuple):
    """An encoder and its batch."""

    layers: int
    width: int
    heads: int
    length: int
    batch: int


BERT, TINY = Size(2, 768, 12, 128, 4), Size(12, 16, 2, 8, 2)


def in_mode(mode: str, work: Callable[..., object], *arguments: Any) -> Callable[[], None]:
    compiled = work if mode == "eager" else tf.function(work, jit_compile=mode == "xla", autograph=False)

    def run() -> None:
        compiled(*arguments)
        tf.test.experimental.sync_devices()

    return run


def keras_adamw(**settings: Any) -> Any:
    return keras.optimizers.AdamW(LR, weight_decay=0.01, epsilon=1e-8, **settings)


class Bag(tf.Module):
    """Weights whose gradients are given."""

    def __init__(self, start: Sequence[Array]) -> None:
        self.items = [tf.Variable(array) for array in start]

    def arrays(self) -> list[Array]:
        return [variable.numpy() for variable in self.items]

    def loss(self, gradients: Sequence[tf.Tensor]) -> tf.Tensor:
        """Its backward pass costs nothing, so a graph that holds it times the update alone."""

        @tf.custom_gradient
        def given(*weights: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            return tf.zeros(()), lambda _: list(gradients)

        return given(*map(tf.convert_to_tensor, self.items))


def ours(
    mode: str,
    model: Bag,
    gradients: Sequence[tf.Tensor],
    optimizer: Any,
    dtype: str = "float16",
    **settings: Any,
) -> tuple[Contender, MixedPrecision]:
    policy = Policy(dtype, loss_scale=DynamicScale(SCALE, growth_interval=10**6), clip_norm=1, **settings)
    amp = MixedPrecision(model, optimizer, policy)

    def backward(gradients: Sequence[tf.Tensor]) -> None:
        with tf.GradientTape() as tape:
            loss = model.loss(gradients)
        amp.backward(loss, tape=tape)

    def both(gradients: Sequence[tf.Tensor]) -> None:
        backward(gradients)
        amp.update()

    if mode == "eager":
        return Contender(in_mode(mode, amp.update), in_mode(mode, backward, gradients)), amp
    return Contender(in_mode(mode, both, gradients)), amp


def theirs(mode: str, model: Bag, gradients: Sequence[tf.Tensor]) -> Contender:
    optimizer = keras.optimizers.LossScaleOptimizer(keras_adamw(global_clipnorm=1.0), SCALE)
    optimizer.build(model.items)
    return Contender(in_mode(mode, lambda given: optimizer.apply(list(given), list(model.items)), gradients))


def data(shapes: Sequence[tuple[int, ...]]) -> tuple[list[Array], list[tf.Tensor]]:
    """Weights, and gradients that are already scaled."""
    gradients = [tf.constant(array) for array in random_arrays(shapes, 2**-6 * SCALE, seed=1)]
    return random_arrays(shapes, 2**-5, seed=0), gradients


def update() -> Iterator[Row]:
    start, gradients = data(bert_shapes(768, 2, 8000))
    for mode, rounds, target in (("eager", 9, 1 / 8), ("graph", 15, 1 / 2), ("xla", 15, 1 / 1.25)):
        model, neutral = Bag(start), optim.AdamW(LR, eps=1e-8, weight_decay=0.01, variant="keras")
        runs = {
            "": ours(mode, Bag(start), gradients, neutral),
            ", O2": ours(mode, Bag(start), gradients, neutral, level="O2"),
            ", Keras's AdamW": ours(mode, Bag(start), gradients, keras_adamw()),
        }
        contenders = {name: run[0] for name, run in runs.items()}
        times = interleaved({"theirs": theirs(mode, model, gradients), **contenders}, rounds, warm_up=1)
        for name, (_, amp) in runs.items():
            require_same_weights(mode + name, start, list(amp.master_weights().values()), model.arrays())
            yield Row(f"update, {mode}{name}", RECIPE, times[name], times["theirs"], None if name else target)


def encoder(dtype: str = "float32", size: Size = BERT) -> keras.Model:
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((size.length, size.width))
    for _ in range(size.layers):
        attended = layers.MultiHeadAttention(size.heads, size.width // size.heads, dtype=dtype)(x, x)
        x = layers.LayerNormalization(dtype=dtype)(layers.Add(dtype=dtype)([x, attended]))
        fed = layers.Dense(size.width, dtype=dtype)(layers.Dense(4 * size.width, "gelu", dtype=dtype)(x))
        x = layers.LayerNormalization(dtype=dtype)(layers.Add(dtype=dtype)([x, fed]))
    return keras.Model(inputs, x)


def dense_layers(count: int, width: int) -> keras.Model:
    hidden = (layers.Dense(width, "relu") for _ in range(count - 1))
    return keras.Sequential([keras.Input((width,)), *hidden, layers.Dense(1)])


def batch_for(size: Size) -> list[tf.Tensor]:
    shape = (2, size.batch, size.length, size.width)
    return list(tf.unstack(np.random.default_rng(0).normal(size=shape).astype("float32")))


def loss_of(model: keras.Model) -> Callable[..., tf.Tensor]:
    return lambda x, y: tf.reduce_mean(tf.square(tf.cast(model(x, training=True), tf.float32) - y))


def with_ampbridge(dtype: str, size: Size = BERT, optimizer: Any = None, **settings: Any) -> Contender:
    model = encoder(size=size)
    amp = MixedPrecision(model, optimizer or optim.AdamW(LR), Policy(dtype, clip_norm=1, **settings))
    return Contender(in_mode("eager", amp.compile(loss_of(model)), *batch_for(size)))


def with_keras(dtype: str, size: Size = BERT) -> Contender:
    """Keras's own recipe in a graph. It clips, and uses its AdamW."""
    model, optimizer = encoder(dtype, size), keras_adamw(global_clipnorm=1.0)
    if dtype == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, SCALE)
    optimizer.build(model.trainable_weights)

    def run(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(loss_of(model)(x, y))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return Contender(in_mode("graph", run, *batch_for(size)))


def step() -> Iterator[Row]:
    """Two BERT-base layers on 512 tokens, in a graph."""
    halves = {dtype: with_ampbridge(dtype) for dtype in ("float16", "bfloat16")}
    contenders = {"float32": with_keras("float32"), "exact": with_ampbridge("float16", arithmetic="exact")}
    # Without the instructions Keras's bfloat16 step takes many minutes, so there it is not timed.
    mixed = [f"mixed_{dtype}" for dtype in halves if dtype == "float16" or has_half_kernels(dtype)]
    times = interleaved(contenders | halves | {name: with_keras(name) for name in mixed}, 11, warm_up=1)
    for dtype in halves:
        yield Row(f"step, {dtype} O1", "float32", times[dtype], times["float32"], 1.6)
        if (name := f"mixed_{dtype}") in mixed:
            yield Row(f"step, {dtype} O1", f"Keras's {name}", times[dtype], times[name], 1)
    yield Row("step, exact", "float32", times["exact"], times["float32"], 4)


def _in_cpu_time(contenders: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Interleave them, and count the milliseconds of all this process's threads. On a GPU, count the clock's."""
    spent: dict[str, list[float]] = {name: [] for name in contenders}

    def counted(name: str) -> None:
        began = time.process_time()
        contenders[name].run()
        spent[name].append(1000 * (time.process_time() - began))

    timed = {
        name: Contender(functools.partial(counted, name), own.prepare) for name, own in contenders.items()
    }
    on_the_clock = interleaved(timed, rounds, warm_up=1)
    return on_the_clock if has_gpu() else {name: found[1:] for name, found in spent.items()}


def fp8(rounds: int = 5) -> Iterator[Row]:
    """Two BERT-base layers on 512 tokens. XLA compiles the quantizing of an activation only if its shape is fixed."""
    model, batch = encoder(), batch_for(BERT)
    open_batch = {"input_signature": [tf.TensorSpec((None, BERT.length, BERT.width))] * 2}
    ways: dict[str, tuple[str, dict[str, Any]]] = {
        "graph": ("graph", {}),
        "graph, open batch": ("graph", open_batch),
        "eager": ("eager", {}),
        "xla": ("xla", {}),
    }
    runs = {
        recipe: MixedPrecision(model, optim.AdamW(LR), Policy("bfloat16", clip_norm=1, fp8=recipe))
        for recipe in (None, "tensorwise", "rowwise", "mx")
    }
    for way, (mode, options) in ways.items():
        steps = {str(recipe): amp.compile(loss_of(model), mode, **options) for recipe, amp in runs.items()}
        times = _in_cpu_time(
            {name: Contender(in_mode("eager", s, *batch)) for name, s in steps.items()}, rounds
        )
        for recipe in filter(None, runs):
            yield Row(f"step, {way}, FP8 {recipe}", "bfloat16", times[recipe], times["None"], 2)


def without_masters(rounds: int = 5) -> Iterator[Row]:
    """The bytes per parameter in variables and gradients, and the update's time, by the type that the model has."""
    start, gradients = data(bert_shapes(768, 2, 8000))
    count, models = sum(array.size for array in start), []
    for stored in ("float32", "bfloat16"):
        given, contenders, held = [tf.cast(gradient, stored) for gradient in gradients], {}, {}
        for rounding in ("nearest", "kahan", "stochastic"):
            before, has_masters = _bytes_in_variables(), rounding == "nearest"
            models.append(Bag([tf.cast(array, stored) for array in start]))  # One that is freed would count.
            adamw = optim.AdamW(LR, moments="float32" if has_masters else "bfloat16")
            settings = {"level": "O2", "master_weights": has_masters, "rounding": rounding}
            contenders[rounding] = ours("eager", models[-1], given, adamw, "bfloat16", **settings)[0]
            total = _bytes_in_variables() - before + sum(gradient.numpy().nbytes for gradient in given)
            held[rounding] = [round(total / count, 2)]
        times = _in_cpu_time(contenders, rounds)
        for rounding in ("kahan", "stochastic"):
            what = f"a {stored} model, {rounding}"
            yield Row(f"held, {what}", "masters", held[rounding], held["nearest"], 1, "B")
            yield Row(f"update, {what}", "masters", times[rounding], times["nearest"])


def tiny() -> Iterator[Row]:
    """Twelve tiny layers in a graph, where the number of operations and the host set the pace."""
    for dtype in ("float16", "bfloat16"):
        if dtype == "bfloat16" and not has_half_kernels(dtype):
            continue
        # The default scale would skip the first steps, which is less work.
        scale = {"loss_scale": DynamicScale(SCALE)} if dtype == "float16" else {}
        runs = {
            "O1": with_ampbridge(dtype, TINY, **scale),
            "O2": with_ampbridge(dtype, TINY, level="O2", **scale),
            "O1, Keras's AdamW": with_ampbridge(dtype, TINY, keras_adamw(), **scale),
        }
        times = interleaved({"theirs": with_keras(f"mixed_{dtype}", TINY), **runs}, 101)
        for name in runs:
            beside, target = f"Keras's mixed_{dtype}", None if "Keras" in name else 1.05
            yield Row(f"tiny step, {dtype} {name}", beside, times[name], times["theirs"], target)


def passes(model: keras.Model, batch: Sequence[tf.Tensor], policy: Policy | None = None) -> tuple[Any, Any]:
    amp = policy and MixedPrecision(model, optim.SGD(LR), policy)

    def forward() -> tuple[tf.GradientTape, tf.Tensor]:
        with tf.GradientTape() as tape, amp.autocast() if amp else contextlib.nullcontext():
            return tape, loss_of(model)(*batch)

    return forward, lambda tape, loss: tape.gradient(loss, model.trainable_weights)


def activations() -> Iterator[Row]:
    """Counts of bytes, in the graph that a GPU would get and eagerly on this CPU."""
    batch, policy = batch_for(BERT), Policy("float16", level="O2")
    with footprints.as_on_a_gpu():
        theirs = footprints.traced(*passes(encoder("mixed_float16"), batch))
        traced = footprints.traced(*passes(encoder(), batch, policy))
    for count in ("saved", "moved"):
        sizes = [getattr(traced, count) / 2**20], [getattr(theirs, count) / 2**20]
        yield Row(f"{count} in a GPU's graph, traced", "Keras's mixed_float16", *sizes, 1.05, "MiB")
    if has_gpu():
        return

    def held(model: keras.Model, batch: Sequence[tf.Tensor], policy: Policy | None = None) -> list[float]:
        return [footprints.held_eagerly(passes(model, batch, policy)[0], model.variables) / 2**20]

    model, batch = dense_layers(16, 256), [tf.ones((4096, 256)), tf.ones((4096, 1))]
    sizes = held(model, batch, policy), held(model, batch)
    yield Row("held eagerly, 16 dense layers", "float32", *sizes, 0.65, "MiB")
    # Keras's norms and attention compute in float32, under its own mixed policy too.
    size = Size(2, 128, 4, 64, 16)
    batch = batch_for(size)
    found = held(encoder(size=size), batch, policy)
    for dtype, target in (("float32", None), ("mixed_float16", 1.05)):
        yield Row("held eagerly, an encoder", dtype, found, held(encoder(dtype, size), batch), target, "MiB")


def loading() -> list[Row]:
    start, gradients = data(bert_shapes(768, 2, 8000))
    return load_memory("load", ours("eager", Bag(start), gradients, optim.AdamW(LR))[1])


def compilation() -> Iterator[Row]:
    """The first call of a compiled step, for 20 tensors and for 200."""

    def first_call(mode: str, tensors: int) -> list[float]:
        model = dense_layers(tensors // 2, 8)
        amp = MixedPrecision(model, optim.AdamW(LR), Policy("float16", clip_norm=1))
        run = in_mode("eager", amp.compile(loss_of(model), mode), tf.ones((4, 8)), tf.ones((4, 1)))
        return interleaved({mode: Contender(run)}, 1, warm_up=0)[mode]

    for mode in ("graph", "xla"):
        _, once, tenfold = (first_call(mode, tensors) for tensors in (2, 20, 200))
        yield Row(f"first step, {mode}, ten times the tensors", "once", tenfold, once, 10)


def _bytes_in_variables() -> int:
    gc.collect()
    variables = (thing for thing in gc.get_objects() if issubclass(type(thing), tf.Variable))
    return sum(variable.shape.num_elements() * variable.dtype.size for variable in variables)


def memory() -> Iterator[Row]:
    """Bytes per parameter in variables and in the gradients. A float32 model stores no half weights."""
    start, gradients = data(bert_shapes(768, 2, 8000))
    count, kept = sum(array.size for array in start), []
    cases: dict[str, tuple[dict[str, Any], int]] = {
        "O1": ({}, 16),
        "O2": ({"level": "O2"}, 16),
        "O2, accumulating": ({"level": "O2", "accumulate": 2}, 20),
    }
    for name, (settings, allowed) in cases.items():
        before = _bytes_in_variables()
        kept.append(ours("eager", Bag(start), gradients, optim.AdamW(LR), **settings))
        held = (_bytes_in_variables() - before + sum(g.numpy().nbytes for g in gradients)) / count
        yield Row(f"held, {name}", "the allowance", [round(held, 2)], [allowed], 1, "B")
        contender = kept[-1][0]
        interleaved({name: contender}, 1)
        contender.prepare()
        if not has_gpu() and not uses_onednn():  # Of a CPU's allocators, only oneDNN's keeps statistics.
            continue
        tf.config.experimental.reset_memory_stats(DEVICE)
        level = tf.config.experimental.get_memory_info(DEVICE)["current"]
        contender.run()
        if level:
            peak = tf.config.experimental.get_memory_info(DEVICE)["peak"] - level
            yield Row(f"update's temporaries, {name}", "the model in float32", [peak / count], [4], 1, "B")


def scaling() -> Iterator[Row]:
    """Both sizes are beyond the caches. The target allows a fifth for noise."""

    def contender(shapes: Sequence[tuple[int, ...]]) -> Contender:
        start, gradients = data(shapes)
        return ours("eager", Bag(start), gradients, optim.AdamW(LR))[0]

    cases = {"parameters": ([(2**18,)] * 20, [(10 * 2**18,)] * 20), "tensors": ([(64,)] * 20, [(64,)] * 200)}
    for name, (once, tenfold) in cases.items():
        times = interleaved({"once": contender(once), "tenfold": contender(tenfold)}, 9)
        yield Row(f"update, ten times the {name}", "once", times["tenfold"], times["once"], 12)
    history = interleaved({"steps": contender([(64,)] * 20)}, 500)["steps"]
    yield Row("500 updates", "the first 50", [sum(history)], [sum(history[:50])], 12)


PARTS = {
    "update": update,
    "step": step,
    "rounding": without_masters,
    "fp8": fp8,
    "host": tiny,
    "memory": lambda: itertools.chain(memory(), activations(), loading()),
    "scaling": lambda: itertools.chain(scaling(), compilation()),
}
