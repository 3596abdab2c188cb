"""JAX's benchmarks: a jitted step beside the same model cast by hand, with optax and Flax's DynamicScale."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training import dynamic_scale

from ampbridge import MixedPrecision, Policy, optim
from ampbridge_jax import Functional
from ampbridge_jax.compiling import CompiledStep
from harness import Row
from jax_harness import (
    DECAY,
    HALVES,
    LEVELS,
    LR,
    SCALE,
    Trainer,
    batch_of,
    compared,
    policy,
    threaded,
    timings,
)
from jax_models import MODELS, TINY, Model


def loss_of(model: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean(jnp.square(model(x).astype(jnp.float32) - y))


def split(module: Any) -> tuple[Callable[..., Any], Any, Any]:
    """A pure loss function, the parameters, and the statistics."""
    graph, params, statistics = nnx.split(module, nnx.Param, ...)

    def loss_fn(params: Any, statistics: Any, *batch: jax.Array) -> tuple[jax.Array, Any]:
        merged = nnx.merge(graph, params, statistics, copy=True)
        return loss_of(merged, *batch), nnx.state(merged, nnx.Not(nnx.Param))

    return loss_fn, params, statistics


def by_hand(model: Model, dtype: str) -> Trainer:
    """The state is in plain lists, which cost JAX the least on the host."""
    (loss_fn, *variables), adamw = split(model.build(dtype)), optax.adamw(LR, weight_decay=DECAY)
    leaves, structures = zip(*map(jax.tree.flatten, variables), strict=True)

    def flat_loss(params: Any, statistics: Any, *batch: jax.Array) -> Any:
        loss, new = loss_fn(structures[0].unflatten(params), structures[1].unflatten(statistics), *batch)
        return loss, jax.tree.leaves(new)

    def step(state: Any, *batch: jax.Array) -> Any:
        (params, statistics, moments), scale = state
        differentiate = scale.value_and_grad(flat_loss, has_aux=True)
        scale, is_finite, (loss, statistics), gradients = differentiate(params, statistics, *batch)
        changes, moments = adamw.update(gradients, moments, params)
        new = optax.apply_updates(params, changes), statistics, moments
        return (jax.tree.map(functools.partial(jnp.where, is_finite), new, state[0]), scale), loss

    scale = dynamic_scale.DynamicScale(fin_steps=jnp.int32(0), scale=jnp.float32(SCALE))
    return threaded(
        step, ((*leaves, adamw.init(leaves[0])), scale), batch_of(model.batch), lambda state: state[0][0]
    )


def functional(model: Model, dtype: str, level: str) -> Trainer:
    loss_fn, params, statistics = split(model.build())
    amp = Functional(optax.adamw(LR, weight_decay=DECAY), policy(dtype, level))

    def step(state: Any, *batch: jax.Array) -> Any:
        state, report = amp.step(state, loss_fn, *batch)
        return state, report.loss

    return threaded(step, amp.init(params, model_state=statistics), batch_of(model.batch), amp.params)


def compiled(model: Model, dtype: str, level: str) -> Trainer:
    module, batch = model.build(), batch_of(model.batch)
    amp = MixedPrecision(module, optim.AdamW(LR, weight_decay=DECAY), policy(dtype, level))
    step, found = amp.compile(functools.partial(loss_of, module)), []

    def lower(own: CompiledStep, *arguments: Any) -> Any:
        found.append(own.lower(*arguments).compile())
        return call(own, *arguments)

    call = CompiledStep.__call__
    with mock.patch.object(CompiledStep, "__call__", lower):
        waiting = [step(*batch)]

    def weights() -> Any:
        masters = amp.master_weights()
        return [
            masters[".".join(map(str, path))] for path, _ in nnx.to_flat_state(nnx.state(module, nnx.Param))
        ]

    # The step that was taken here stands for the first call, so that all contenders take equally many.
    return Trainer(lambda: (waiting.pop() if waiting else step(*batch)).fields["loss"], weights, found[0])


def under_nnx_jit(model: Model, dtype: str) -> Callable[[], Any]:
    """The hand-cast model as Flax's guides train one, with no loss scale."""
    module, batch = model.build(dtype), batch_of(model.batch)
    optimizer = nnx.Optimizer(module, optax.adamw(LR, weight_decay=DECAY), wrt=nnx.Param)

    @nnx.jit
    def step(module: Any, optimizer: Any, *batch: jax.Array) -> jax.Array:
        loss, gradients = nnx.value_and_grad(loss_of)(module, *batch)
        optimizer.update(module, gradients)
        return loss

    return lambda: step(module, optimizer, *batch)


def contenders(name: str, model: Model, dtype: str) -> tuple[dict[str, Trainer], Trainer]:
    ways = itertools.product({"amp.compile": compiled, "Functional": functional}.items(), LEVELS)
    ours = {f"{name}, {dtype} {level}, {way}": make(model, dtype, level) for (way, make), level in ways}
    return ours, by_hand(model, dtype)


def step() -> Iterator[Row]:
    """Time and memory come from the same compilations, which take most of the time."""
    for (name, model), dtype in itertools.product(MODELS.items(), HALVES):
        yield from compared(*contenders(name, model, dtype), rounds=41)


def tiny() -> Iterator[Row]:
    """Two tiny layers, where the host sets the pace."""
    for dtype in HALVES:
        rows = compared(*contenders("tiny", TINY, dtype), rounds=101, steps=4)
        yield from (row for row in rows if row.unit == "ms")
    pair = {"ours": compiled(TINY, "bfloat16", "O1").step, "theirs": under_nnx_jit(TINY, "bfloat16")}
    times = timings(pair, rounds=101, steps=4)
    yield Row("step, tiny, bfloat16 O1, amp.compile", "nnx.jit", times["ours"], times["theirs"])


def fp8() -> Iterator[Row]:
    """Emulated FP8 beside our own bfloat16 step."""
    model = MODELS["transformer"]

    def contender(recipe: str | None) -> Callable[[], Any]:
        module, batch = model.build(), batch_of(model.batch)
        amp = MixedPrecision(module, optim.AdamW(LR), Policy("bfloat16", fp8=recipe))
        step = amp.compile(functools.partial(loss_of, module))
        return lambda: step(*batch)

    recipes = ("tensorwise", "rowwise", "mx")
    times = timings({str(recipe): contender(recipe) for recipe in (None, *recipes)}, rounds=9)
    for recipe in recipes:
        yield Row(f"transformer, fp8 {recipe}", "bfloat16", times[recipe], times["None"], 2)


PARTS = {"step": step, "fp8": fp8, "host": tiny}
