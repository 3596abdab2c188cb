"""The backward pass, which dygraph runs at once and a static program gets as further operators."""

import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ampbridge import AmpWarning
from ampbridge.backend import Tensor, refusals
from ampbridge_paddle.autocast import interception, rounding
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.autocast.patching import Attribute, Patches
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.model import Models, installed
from ampbridge_paddle.private import eager, ir, operators, optimizers, product_gradients
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.scopes import Scope


def in_program(scaled: Tensor, parameters: list[Tensor]) -> list[Tensor | None]:
    """Append the backward pass to the program, and return each parameter's gradient or None."""
    live = [index for index, parameter in enumerate(parameters) if not parameter.stop_gradient]
    with interception.product_rules_in_place(), product_gradients.for_the_step():
        found = ir.gradients(scaled, [p.local(parameters[index]) for index in live]) if live else []
    if operators.in_legacy_ir():
        with ir.optimizer_role():
            product_gradients.apply_in_legacy_ir()
    rounding.mend_gradients()
    with ir.optimizer_role():
        by_index = {index: p.detach(g) for index, g in zip(live, found, strict=True) if g is not None}
    return [by_index.get(index) for index in range(len(parameters))]


_awaiting: dict[int, frozenset[int]] = {}
"""For each run that is between `backward` and `update`, the ids of its parameters."""
_UPDATE = getattr(*optimizers.UPDATE)


def _guarded_update(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stop any of Paddle's optimizers before it applies a gradient that is still scaled."""
    held = set(map(id, optimizers.parameters_to_update(*args, **kwargs)))
    if not all(map(held.isdisjoint, list(_awaiting.values()))):
        raise refusals.early_optimizer_step()
    return _UPDATE(optimizer, *args, **kwargs)


_GUARD = Patches({}, lambda: [Attribute(*optimizers.UPDATE, _UPDATE, _guarded_update)])


def _stop_waiting(run: int) -> None:
    if run in _awaiting:
        _GUARD.need(run, False)
        del _awaiting[run]


class DygraphBackward:
    """Calls `Tensor.backward`, because `paddle.grad` bypasses DataParallel's hooks and recomputed blocks."""

    def __init__(self, models: Models, earlier: "DygraphBackward | None" = None) -> None:
        self._models = models
        self._parameters = {w.name: t for w, t in models.parameters.items() if w.trainable}
        self._ids = frozenset(map(id, self._parameters.values()))
        self._exposed: Mapping[str, tuple[Tensor, bytes]] | None = None
        """The gradients that were left in the parameters' `grad`, with their fingerprints."""
        weakref.finalize(self, _stop_waiting, id(self))
        self._warned: set[object] = earlier._warned if earlier else set()

    def warn_of_hooks(self, warning: Callable[[str], AmpWarning]) -> None:
        """Give this `warning` once, for the first weight that has a hook."""
        if warning in self._warned:
            return
        for name, parameter in self._parameters.items():
            if not parameter.stop_gradient and eager.has_had_hooks(parameter):
                self._warned.add(warning)
                warnings.warn(warning(name), stacklevel=2)
                return

    def backward(self, scaled: Tensor, context: AutocastContext, retain: bool) -> list[Tensor | None]:
        """Return the gradient of each trainable parameter, or None for an unused one."""
        self.refuse_foreign_gradients()
        if scaled.stop_gradient:
            return [None] * len(self._parameters)
        others = self._of_other_runs(scaled)
        context.in_backward = True
        with _setting_aside(others):
            with interception.activated(context):
                eager.backward(scaled, retain)
            # The update overwrites them, and a backward pass may give two weights the same memory.
            return eager.made_disjoint(list(self._take().values()))

    def _of_other_runs(self, loss: Tensor) -> list[Tensor]:
        """Return the parameters of other runs that the loss depends on, as a generator's does on its critic.

        Those runs must not find its gradients. Any other run may be at work in another thread.
        """
        runs = [run for run in installed() if run is not self._models and not run.in_program]
        others = {key: t for run in runs for key, t in run.by_id.items() if key not in self._ids}
        if threading.active_count() == 1:  # Setting all of them aside is quicker than walking the graph.
            return list(others.values())
        visited = set(self._models.visited)
        unseen = [t for key, t in others.items() if key not in visited and not t.stop_gradient]
        used = [t for key, t in others.items() if key in visited]
        return [*used, *(eager.reached_by(loss, unseen) if unseen else ())]

    def await_update(self, gradients: Sequence[Tensor | None], expose: bool) -> None:
        """Keep optimizers off the parameters until `clear`.

        With `expose`, the gradients stay in `grad` meanwhile, and `clear` refuses any change to them.
        """
        _awaiting[id(self)] = self._ids
        _GUARD.need(id(self), True)
        if expose:
            present = {name: g for name, g in zip(self._parameters, gradients, strict=True) if g is not None}
            self._exposed = {name: (g, numpy_kernels.fingerprint(g)) for name, g in present.items()}
            for name, gradient in present.items():
                eager.give_gradient(self._parameters[name], gradient)

    def _take(self) -> dict[str, Tensor | None]:
        _stop_waiting(id(self))
        taken = eager.take_gradients(list(self._parameters.values()))
        self._exposed = None
        return dict(zip(self._parameters, taken, strict=True))

    def refuse_foreign_gradients(self) -> None:
        if self._exposed is None and not eager.has_any_gradient(self._parameters.values()):
            _stop_waiting(id(self))
            return
        are_ours = self._exposed or ()  # An interrupt can leave them behind.
        for name, gradient in self._take().items():
            # Optimizer.clear_grad leaves zeros.
            if gradient is not None and name not in are_ours and gradient.numpy().any():
                raise refusals.foreign_gradient(name)

    def clear(self) -> None:
        exposed = self._exposed
        if exposed is None:
            self.refuse_foreign_gradients()
            return
        for name, now in self._take().items():
            if name not in exposed:
                changed = now is not None and bool(numpy_kernels.read(now).any())
            else:
                ours, fingerprint = exposed[name]
                held = [ours] if now is not None and now.data_ptr() == ours.data_ptr() else [ours, now]
                changed = any(g is None or numpy_kernels.fingerprint(g) != fingerprint for g in held)
            if changed:
                raise refusals.changed_gradient(name)


def _setting_aside(parameters: Sequence[Tensor]) -> Scope:
    """Let a backward pass write to these parameters' `grad`, which is afterwards what it was before."""
    before = eager.read_gradients(parameters) if eager.has_any_gradient(parameters) else []
    held = [pair for pair in zip(parameters, before, strict=False) if pair[1] is not None]

    def put_back() -> None:
        if eager.has_any_gradient(parameters):
            eager.take_gradients(parameters)
        for parameter, gradient in held:
            eager.give_gradient(parameter, gradient)

    return Scope(lambda: eager.take_gradients([parameter for parameter, _ in held]), put_back)


def uncalled_hook(name: str) -> AmpWarning:
    return AmpWarning(
        f"A compiled step does not call the gradient hook on {name!r}. Use edit_gradients= in its place."
    )


def scaled_loss(loss: Tensor, scale: Tensor) -> Tensor:
    with eager.gradient_mode(True):
        wide = "float64" if p.dtype_of(loss) == "float64" else "float32"
        return p.multiply(p.reshape(p.cast(loss, wide), ()), p.cast(scale, wide))
