"""Counting sites in a graph, where a loop or a branch decides only as it runs how many it takes.

From the first of those on, the number of the next site is a tensor. It travels with the step of the core's
`Position`, so it is replayed and reset along with that. The eager mode and the graph modes then get the same masks.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ampbridge.backend import Masks, Position, Tensor
from ampbridge_tensorflow.dropout import seeding
from ampbridge_tensorflow.private import Function

_COUNTED = "_ampbridge_counted"


def reached(masks: Masks) -> tuple[Tensor, Tensor | int]:
    """Return the step, and the number of the next site."""
    step, site, _ = masks.position
    return getattr(step, _COUNTED, (step, site))


def move_to(masks: Masks, step: Tensor, site: Tensor) -> None:
    """Make this int64 tensor the number of the next site."""
    # The core stores the position's step as the count of passes, in which one that drew nothing has no part.
    passes = step - tf.cast(tf.equal(site, 0), step.dtype)
    setattr(passes, _COUNTED, (step, site))
    masks.position = Position(passes, 1, masks.position.sequence)


def _next_site(masks: Masks) -> Tensor:
    return tf.cast(reached(masks)[1], tf.int64)


def _masks_here() -> Masks | None:
    current = seeding.thread.seeding
    return current.masks if current is not None and current.is_here() else None


def choose(build: Function, branches: Sequence[Function]) -> Any:
    """Return the conditional `build(branches)`, which takes the sites of the branch that runs."""
    masks = _masks_here()
    if masks is None:
        return build(branches)
    start, step, ends = masks.position, reached(masks)[0], []

    def counted(branch: Function) -> tuple[Any, Tensor]:
        with masks.replaying(start):
            results = branch()
            ends.append(masks.position)
            return results, _next_site(masks)

    results, site = build([functools.partial(counted, branch) for branch in branches])
    if any(end is not start for end in ends):
        move_to(masks, step, site)
    return results


def loop(build: Function, condition: Function, body: Function, values: Any, **settings: Any) -> Any:
    """Return the loop `build(condition, body, values, **settings)`, in which each turn takes sites of its own."""
    masks = _masks_here()
    if masks is None:
        return build(condition, body, values, **settings)
    step, draws = reached(masks)[0], []

    def goes_on(site: Tensor, values: Any) -> Any:
        with seeding.noting(unsupported="the condition of a tf.while_loop"):
            return condition(*values)

    def turn(site: Tensor, values: Any) -> list[Any]:
        with masks.replaying(masks.position):
            move_to(masks, step, site)
            start, results = masks.position, body(*values)
            draws.append(masks.position is not start)
            return [_next_site(masks), results if tf.nest.is_nested(results) else [results]]

    if settings.get("shape_invariants") is not None:
        settings["shape_invariants"] = [tf.TensorShape(()), settings["shape_invariants"]]
    keeps_structure = settings.pop("return_same_structure", True)
    site, results = build(goes_on, turn, [_next_site(masks), values], **settings)
    if any(draws):
        move_to(masks, step, site)
    flat = tf.nest.flatten(results, expand_composites=True)
    return results if keeps_structure or len(flat) != 1 else flat[0]
