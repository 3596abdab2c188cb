"""Reducing across replicas, so that all of them decide on the same numbers.

Each replica sends its weighted sum of gradients, times the loss scale so that a half type on the wire
keeps small values. The mean of those, divided by the scale and the mean weight, is the mean over all items.
An overflow anywhere makes that mean non-finite everywhere.
"""

import json
from collections.abc import Mapping
from typing import Any

from ampbridge.backend import Fold, Replicas, Tensor, Weight
from ampbridge.spec.checks import shown
from ampbridge.spec.errors import SettingError
from ampbridge.training.accumulation import GradientAccumulator
from ampbridge.training.gradients import AccumulatedGradients, weighted
from ampbridge.training.state import RunState


class GradientSync:
    def __init__(self, state: RunState, replicas: Replicas) -> None:
        self._backend, self._f, self._weights = state.backend, state.f, state.trainable
        self._replicas = replicas

    def _zeros(self, weight: Weight) -> Tensor:
        return self._backend.ops.zeros(weight.stored.full_shape)

    def combine(
        self, local: AccumulatedGradients, scale: Tensor, when: Tensor | None
    ) -> AccumulatedGradients:
        """Turn this replica's gradients into those of all replicas."""
        ops, f, count = self._backend.ops, self._f, len(self._weights)
        zero, share = f.number(0), f.number(1) if local.weight is None else local.weight
        gradients, divisor = local.gradients, local.divisor
        if not local.reduced:
            factor = f.mul(f.div(share, divisor), scale)
            sent = {
                w: weighted(ops, local.weight, f.mul(f.take(gradients[w]), factor))
                if w in gradients
                else self._zeros(w)
                for w in self._weights
            }
            gradients, divisor = self._replicas.mean_gradients(sent, when), scale

        found_inf = ops.constant([0.0] * count, "float32") if local.found_inf is None else local.found_inf
        own = ops.pack([share, ops.cast(local.bad_loss, "float32"), local.has_gradient, found_inf])
        mean = self._replicas.mean(own, when)
        share, bad, has_gradient, found_inf = ops.unpack(mean, [(), (), (count,), (count,)])
        return AccumulatedGradients(
            gradients,
            ops.where(share > zero, f.mul(divisor, share), f.number(1)),
            weight=share,
            has_gradient=has_gradient,
            surely_used=local.surely_used,
            bad_loss=bad > zero,
            found_inf=found_inf,
            loss=local.loss,
            due=local.due,
        )

    def fold(
        self,
        scale: Tensor,
        share: Tensor | None,
        accumulator: GradientAccumulator | None,
        used: set[Weight],
        *,
        first: bool,
    ) -> Fold:
        """What `combine` would send, one weight at a time, for an engine that reduces as it goes.

        `used` gains each weight that has a gradient here. Only a micro-batch's `first` loss takes the sums.
        """
        f = self._f

        def fold(weight: Weight, gradient: Tensor | None) -> Tensor:
            if gradient is None:
                gradient = self._zeros(weight)
            else:
                used.add(weight)
            if accumulator is None:
                gradient = f.take(gradient)
                return gradient if share is None else weighted(f.ops, share, f.mul(gradient, share))
            total = accumulator.term(gradient, scale, share)
            return f.mul(f.add(accumulator.sums[weight].read(), total) if first else total, scale)

        return fold


def require_agreement(replicas: Replicas, settings: Mapping[str, Any]) -> None:
    """Refuse, on every replica, settings that are not the same on all."""
    first, *others = map(json.loads, replicas.share_text(json.dumps(_flat(settings), default=repr)))
    for index, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise SettingError(
                    f"The replicas differ in {name}: process 0 has {shown(first.get(name))}, and process "
                    f"{index} has {shown(other.get(name))}. Start all of them with the same settings."
                )


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat
