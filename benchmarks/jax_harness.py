"""Comparing jitted steps in time and in memory. It needs JAX alone."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ampbridge import DynamicScale, Policy
from ampbridge.backend import Array
from ampbridge_jax.devices import is_cpu
from harness import Contender, Row, interleaved, require_same_weights

LR, DECAY, SCALE, TARGET = 1e-4, 0.01, 1024.0, 1.05
HALVES, LEVELS = ("float16", "bfloat16"), ("O1", "O2")
RECIPE = "cast by hand"


class Trainer(NamedTuple):
    step: Callable[[], Any]
    """It starts a step, and returns an array to wait for."""
    weights: Callable[[], Any]
    compiled: Any

    def peak(self) -> float:
        """The MiB that XLA plans for the step: arguments, temporaries, and results that reuse no argument."""
        plan = self.compiled.memory_analysis()
        held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return float(held + plan.temp_size_in_bytes) / 2**20

    def arrays(self) -> list[Array]:
        return [np.array(leaf, np.float32) for leaf in jax.tree.leaves(self.weights())]


def batch_of(shape: Sequence[int]) -> list[Any]:
    return list(map(jax.device_put, np.random.default_rng(0).normal(size=(2, *shape)).astype("float32")))


def policy(dtype: str, level: str) -> Policy:
    return Policy(dtype, level=level, loss_scale=DynamicScale(SCALE))


def threaded(
    step: Callable[..., Any], state: Any, batch: Sequence[Any], weights: Callable[[Any], Any]
) -> Trainer:
    """`step(state, *batch)` returns the next state, which gets the memory of the last, and a result."""
    jitted = jax.jit(step, donate_argnums=0)

    def run() -> Any:
        nonlocal state
        state, result = jitted(state, *batch)
        return result

    return Trainer(run, lambda: weights(state), jitted.lower(state, *batch).compile())


def timings(works: Mapping[str, Callable[[], Any]], rounds: int, steps: int = 1) -> dict[str, list[float]]:
    """Each timing is of `steps` steps and then one wait. On a CPU it is the time that all threads have worked."""

    def timed(step: Callable[[], Any]) -> Contender:
        return Contender(lambda: jax.block_until_ready([step() for _ in range(steps)]))

    contenders = {key: timed(step) for key, step in works.items()}
    times = interleaved(contenders, rounds, clock=time.process_time if is_cpu() else time.perf_counter)
    return {key: [each / steps for each in found] for key, found in times.items()}


def compared(ours: Mapping[str, Trainer], theirs: Trainer, rounds: int, steps: int = 1) -> Iterator[Row]:
    start = theirs.arrays()
    times = timings({key: each.step for key, each in {RECIPE: theirs, **ours}.items()}, rounds, steps)
    for key, trainer in ours.items():
        # Adam moves a weight whose gradient is rounding noise as far as any other.
        require_same_weights(key, start, trainer.arrays(), theirs.arrays(), share=0.2)
        yield Row(f"step, {key}", RECIPE, times[key], times[RECIPE], TARGET)
        yield Row(f"peak, {key}", RECIPE, [trainer.peak()], [theirs.peak()], TARGET, "MiB")
