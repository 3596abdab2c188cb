"""TensorFlow's benchmarks."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge.backend import Array
from ampbridge_tensorflow.devices import has_gpu, has_half_kernels
from ampbridge_tensorflow.private.compilers import uses_onednn
from harness import Contender, Row, bert_shapes, interleaved, random_arrays, require_same_weights

LR, SCALE = 1e-4, 1024.0
DEVICE = "GPU:0" if has_gpu() else "CPU:0"
RECIPE = "LossScaleOptimizer, AdamW, global_clipnorm"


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
    mode: str, model: Bag, gradients: Sequence[tf.Tensor], optimizer: Any, **settings: Any
) -> tuple[Contender, MixedPrecision]:
    policy = Policy("float16", loss_scale=DynamicScale(SCALE, growth_interval=10**6), clip_norm=1, **settings)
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


def encoder(dtype: str = "float32") -> keras.Model:
    keras.utils.set_random_seed(0)
    x = inputs = keras.Input((128, 768))
    for _ in range(2):
        attended = layers.MultiHeadAttention(12, 64, dtype=dtype)(x, x)
        x = layers.LayerNormalization(dtype=dtype)(layers.Add(dtype=dtype)([x, attended]))
        fed = layers.Dense(768, dtype=dtype)(layers.Dense(3072, "gelu", dtype=dtype)(x))
        x = layers.LayerNormalization(dtype=dtype)(layers.Add(dtype=dtype)([x, fed]))
    return keras.Model(inputs, x)


def step() -> Iterator[Row]:
    """Two BERT-base layers on 512 tokens, in a graph. Keras's own recipe clips, and uses its AdamW."""
    batch = tf.unstack(np.random.default_rng(0).normal(size=(2, 4, 128, 768)).astype("float32"))

    def loss_of(model: keras.Model) -> Callable[..., tf.Tensor]:
        return lambda x, y: tf.reduce_mean(tf.square(tf.cast(model(x, training=True), tf.float32) - y))

    def with_ampbridge(dtype: str, **settings: Any) -> Contender:
        model = encoder()
        amp = MixedPrecision(model, optim.AdamW(LR), Policy(dtype, clip_norm=1, **settings))
        return Contender(in_mode("eager", amp.compile(loss_of(model)), *batch))

    def with_keras(dtype: str) -> Contender:
        model, optimizer = encoder(dtype), keras_adamw(global_clipnorm=1.0)
        if dtype == "mixed_float16":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, SCALE)
        optimizer.build(model.trainable_weights)

        def run(x: tf.Tensor, y: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(loss_of(model)(x, y))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

        return Contender(in_mode("graph", run, *batch))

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


PARTS = {"update": update, "step": step, "memory": memory, "scaling": scaling}
