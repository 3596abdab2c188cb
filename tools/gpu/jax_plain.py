"""Train a plain pytree with `Functional`, which needs neither Flax nor optax, on the GPU and on the CPU.

`exact` must give the same bits on both. The GPU's `native` run must skip the same steps and end near them.
"""

import argparse
import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampbridge import DynamicScale, Policy, optim
from ampbridge.backend import Array
from ampbridge_jax import Functional
from harness import require_same_weights
from jax_harness import DECAY, LR, SCALE, Trainer, batch_of, policy, threaded

OVERFLOWING = 1


def parameters(layers: int, width: int) -> list[dict[str, Array]]:
    kernels = np.random.default_rng(0).normal(0, width**-0.5, (layers, width, width)).astype("float32")
    return [{"w": kernel, "b": np.zeros(width, "float32")} for kernel in kernels]


def loss_fn(params: Any, x: Any, y: Any, dtype: str | None = None) -> Any:
    """With a `dtype` it is cast by hand."""
    if dtype is not None:
        params, x = jax.tree.map(lambda array: array.astype(dtype), (params, x))
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return jnp.mean(jnp.square(x @ params[-1]["w"] + params[-1]["b"] - y))


def functional(layers: int, shape: Sequence[int], dtype: str, level: str) -> Trainer:
    amp = Functional(optim.AdamW(LR, weight_decay=DECAY), policy(dtype, level))

    def step(state: Any, *batch: Any) -> Any:
        state, report = amp.step(state, loss_fn, *batch)
        return state, report.loss

    return threaded(step, amp.init(parameters(layers, shape[-1])), batch_of(shape), amp.params)


def by_hand(layers: int, shape: Sequence[int], dtype: str) -> Trainer:
    """AdamW and a loss scale that backs off."""

    def step(state: Any, x: Any, y: Any) -> Any:
        (params, mean, square, count), scale = state
        loss, gradients = jax.value_and_grad(lambda p: loss_fn(p, x, y, dtype) * scale)(params)
        gradients, count = jax.tree.map(lambda g: g / scale, gradients), count + 1
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, gradients)
        square = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, square, gradients)

        def moved(p: Any, m: Any, v: Any) -> Any:
            return p - LR * (m / (1 - 0.9**count) / (jnp.sqrt(v / (1 - 0.999**count)) + 1e-8) + DECAY * p)

        is_finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(gradients)]).all()
        new = jax.tree.map(moved, params, mean, square), mean, square, count
        kept = jax.tree.map(functools.partial(jnp.where, is_finite), new, state[0])
        return (kept, jnp.where(is_finite, scale, scale / 2)), loss / scale

    params = parameters(layers, shape[-1])
    moments = [jax.tree.map(np.zeros_like, params) for _ in range(2)]
    state = jax.device_put(((params, *moments, np.float32(0)), np.float32(SCALE)), may_alias=False)
    return threaded(step, state, batch_of(shape), lambda state: state[0][0])


def train(device: Any, steps: int, **settings: Any) -> tuple[list[float], list[bool], list[Array]]:
    """The losses, the skips and the last weights."""
    amp = Functional(
        optim.SGD(0.1, momentum=0.9), Policy(loss_scale=DynamicScale(SCALE), clip_norm=1, **settings)
    )
    state, reports = amp.init(jax.device_put(parameters(3, 32), device)), []
    step = jax.jit(lambda state, x, y, size: amp.step(state, lambda p: loss_fn(p, x, y) * size))
    for place, (x, y) in enumerate(
        np.random.default_rng(1).normal(size=(steps, 2, 16, 32)).astype("float32")
    ):
        state, report = step(state, x, y, np.float32(2.0**126 if place == OVERFLOWING else 1))
        reports.append(report)
    weights = [np.array(leaf) for leaf in jax.tree.leaves(amp.params(state))]
    return [float(r.loss) for r in reports], [bool(r.skipped) for r in reports], weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    steps, cpu, gpu = parser.parse_args().steps, jax.devices("cpu")[0], jax.devices()[0]
    for dtype, level in (("float16", "O2"), ("bfloat16", "O1")):
        run, case = functools.partial(train, steps=steps, dtype=dtype, level=level), f"jax, {dtype} {level}"
        expected, found, native = run(cpu, arithmetic="exact"), run(gpu, arithmetic="exact"), run(gpu)
        if found[:2] != expected[:2] or not all(map(np.array_equal, found[2], expected[2])):
            sys.exit(f"{case}: DIFFERENT. The losses are {found[0]}, and the CPU's are {expected[0]}.")
        if not native[1] == expected[1] == [place == OVERFLOWING for place in range(steps)]:
            sys.exit(f"{case}: native skips {native[1]} and exact {expected[1]}, where one batch overflows.")
        require_same_weights(
            f"{case}, native", jax.tree.leaves(parameters(3, 32)), native[2], expected[2], 0.2
        )
        print(f"{case:26}{steps:4} steps  the CPU's bits, last loss {found[0][-1]:.9g}")


if __name__ == "__main__":
    main()
