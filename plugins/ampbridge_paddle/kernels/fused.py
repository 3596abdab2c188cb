"""The update under `native` in dygraph, on any device, by Paddle's kernels for many tensors at once.

They take their settings from the host, so they run only once the host knows that the update is to be applied.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import paddle

from ampbridge import optim
from ampbridge.backend import Array, Cell, Gradients, KernelOffer, KernelUpdate, Tensor, Weight
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.private import eager, places
from ampbridge_paddle.private import primitives as p

_UNSCALE = "check_finite_and_unscale"


def offers(rule: optim.Optimizer, place: places.Place) -> list[KernelOffer]:
    kernels: list[tuple[Any, type[optim.Optimizer], str]] = [
        (_adam, optim.Adam, "fused_adam"),
        (_sgd, optim.SGD, "merged_momentum"),
    ]
    return [
        KernelOffer(functools.partial(kernel, rule, place), ["float32"], [formula])
        for kernel, formula, name in kernels
        if has_kernels(place, name, "sgd", _UNSCALE)
    ]


def has_kernels(place: places.Place, *kernels: str) -> bool:
    """Return whether a place has these kernels. A CPU has all that are used here."""
    return places.is_cpu(place) or all(places.has_kernel(place, name) for name in kernels)


def fit(place: places.Place, source: Tensor, target: Tensor, slots: Iterable[Tensor] = ()) -> bool:
    """Return whether a kernel may write to `target` and `slots`. It goes by memory, and checks no size itself.

    The `slots` are the run's own tensors, whose dtype and place nothing changes.
    """
    shape = source.shape
    for slot in slots:
        if slot.shape != shape or not slot.is_contiguous():
            return False
    is_alike = eager.is_plain_float32(target) and target.shape == shape and p.dtype_of(source) == "float32"
    return is_alike and 0 not in shape and target.place.is_cpu_place() == places.is_cpu(place)


def tensor_of(cell: Any) -> Tensor:
    """Return a cell's own tensor, which is quicker than `read`."""
    return cell.tensor


def state_of(
    update: KernelUpdate, place: places.Place, weights: Iterable[Weight]
) -> dict[Weight, list[Tensor]]:
    """Return those of `weights` that a kernel can update, each with its parameter and then its slots."""
    if not paddle.in_dynamic_mode() or update.gate is not None:
        return {}
    state, gradients = {}, update.gradients.scaled
    for weight in weights:
        value, slots = (
            eager.detached(tensor_of(weight.stored)),
            [tensor_of(slot[weight]) for slot in update.slots],
        )
        if fit(place, gradients[weight], value, slots):
            state[weight] = [value, *slots]
    return state


def unscaled(gradients: Gradients, weights: Sequence[Weight], place: places.Place) -> list[Tensor]:
    """Return these weights' true gradients, which the caller may overwrite. If allowed, they are made in place."""
    scaled = [gradients.scaled[weight] for weight in weights]
    can_overwrite = gradients.disposable and has_kernels(place, _UNSCALE)
    own = {id(g): g for g in scaled if can_overwrite and eager.is_plain_float32(g) and 0 not in g.shape}
    if own:
        one = p.full((1,), 1, "float32", place)
        p.divide_all_(list(own.values()), p.divide(one, gradients.multiplier))
    return [g if id(g) in own else p.contiguous(gradients[w]) for w, g in zip(weights, scaled, strict=True)]


def _columns(update: KernelUpdate, place: places.Place, state: Mapping[Weight, list[Tensor]]) -> list[Any]:
    """Return the weights, the true gradients and each of the slots, as lists."""
    weights, *slots = zip(*state.values(), strict=True)
    return [weights, unscaled(update.gradients, list(state), place), *slots]


def _add_penalty(columns: Sequence[Sequence[Tensor]], decay: float, place: places.Place) -> None:
    if decay:
        factor = p.full((1,), -decay, "float32", place)
        for weight, gradient in zip(*columns[:2], strict=True):
            p.subtract_scaled_(gradient, factor, weight)


def shortfalls(rule: optim.Adam) -> list[float]:
    """The kernels take 1 - beta from a float32 beta, which leaves their moments short by these factors."""
    return [(1 - beta) / (1 - float(np.float32(beta))) for beta in rule.betas]


def adam_settings(rule: optim.Adam, lr: float, count: int) -> tuple[float, float]:
    """Return the values with which `w -= step_size * m / (sqrt(v) + epsilon)` is the rule's update."""
    c1, c2 = (1.0 if rule.variant == "bert" else 1 - beta**count for beta in rule.betas)
    k1, k2 = shortfalls(rule)
    epsilon = rule.eps * math.sqrt((c2 if rule.variant in ("torch", "paddle") else 1) / k2)
    return lr * k1 / c1 * math.sqrt(c2 / k2), max(epsilon, numpy_kernels.TINY)


def takes_betas(rule: optim.Adam) -> bool:
    """Return whether float32, in which the kernels hold the betas, is fine enough for them."""
    return max(rule.betas) <= 0.9999


def _adam(rule: Any, place: places.Place, update: KernelUpdate) -> list[Weight]:
    if not takes_betas(rule) or not (state := state_of(update, place, update.gradients)):
        return list(update.gradients)
    lr, decay = update.lr.item(), update.weight_decay
    size, epsilon = adam_settings(rule, lr, update.count.item())
    columns = _columns(update, place, state)
    _add_penalty(columns, 0 if rule.decoupled else decay, place)
    step_size, zero = (p.full((1,), value, "float32", place) for value in (size, 0))
    decay = lr * decay / size if rule.decoupled and size else 0.0
    p.fused_adam_(columns, step_size, zero, (*rule.betas, epsilon), decay)
    return [w for w in update.gradients if w not in state]


def _sgd(rule: Any, place: places.Place, update: KernelUpdate) -> list[Weight]:
    if not (state := state_of(update, place, update.gradients)):
        return list(update.gradients)
    columns, lr = _columns(update, place, state), p.reshape(update.lr, (1,))
    _add_penalty(columns, update.weight_decay, place)
    if rule.momentum:
        p.momentum_(columns, lr, rule.momentum, rule.nesterov)
    else:
        for weight, gradient in zip(*columns, strict=True):
            p.subtract_scaled_(weight, lr, gradient)
    return [w for w in update.gradients if w not in state]


def add_scaled(
    sums: Mapping[Weight, Cell], gradients: Mapping[Weight, Tensor], factor: Tensor, place: places.Place
) -> list[Weight]:
    """Compute `sum += gradient * factor` in place, and return the weights for which that cannot be done."""
    if not has_kernels(place, "sgd"):
        return list(gradients)
    negated, left = p.reshape(p.affine(factor, -1.0), (1,)), []
    for weight, gradient in gradients.items():
        if fit(place, gradient, total := tensor_of(sums[weight])):
            p.subtract_scaled_(total, negated, gradient)
        else:
            left.append(weight)
    return left


def move_averages(averages: Mapping[Weight, Cell], share: float, place: places.Place) -> list[Weight]:
    """Move averages this share of the way to their weights, and return those for which that cannot be done."""
    if share == 1 or not has_kernels(place, "lerp"):  # Interpolation need not end at the very weight.
        return list(averages)
    factor, left = p.full((), share, "float32", place), []
    for weight, cell in averages.items():
        if fit(place, value := weight.stored.read(), average := tensor_of(cell)):
            p.lerp_(average, value, factor)
        else:
            left.append(weight)
    return left


def sums_of_squares(tensors: Sequence[Tensor], place: places.Place) -> Array:
    """Return the sum of squares of each float32 tensor. The host waits for them."""
    if places.is_cpu(place):
        return numpy_kernels.sums_of_squares(tensors)
    sums, present = np.zeros(len(tensors)), [i for i, tensor in enumerate(tensors) if 0 not in tensor.shape]
    if present:
        sums[present] = p.concat([p.sum_of_squares(tensors[index]) for index in present]).numpy()
    # The squares may have left float32's range, where the values have not.
    if doubtful := present if sums.sum() < 1e-20 else np.flatnonzero(sums == math.inf).tolist():
        wide = (p.cast(tensors[index], "float64") for index in doubtful)
        sums[doubtful] = p.concat([p.sum_of_squares(tensor) for tensor in wide]).numpy()
    return sums
