"""The backward pass, which dygraph runs at once and a static program gets as further operators."""

from collections.abc import Mapping

import paddle

from ampbridge.backend import Tensor, refusals
from ampbridge_paddle.autocast import interception
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.model import INSTALLED, Models
from ampbridge_paddle.private import eager, ir
from ampbridge_paddle.private import primitives as p


def in_program(scaled: Tensor, parameters: list[Tensor]) -> list[Tensor | None]:
    """Append the backward pass to the program, and return each parameter's gradient or None."""
    live = [index for index, parameter in enumerate(parameters) if not parameter.stop_gradient]
    found = ir.gradients(scaled, [p.local(parameters[index]) for index in live]) if live else []
    with ir.optimizer_role():
        by_index = {index: p.detach(g) for index, g in zip(live, found, strict=True) if g is not None}
    return [by_index.get(index) for index in range(len(parameters))]


class DygraphBackward:
    """Calls `Tensor.backward`, because `paddle.grad` bypasses DataParallel's hooks and recomputed blocks."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._parameters = {w.name: t for w, t in models.parameters.items() if w.trainable}
        self._exposed: Mapping[str, tuple[Tensor, bytes]] | None = None
        """The gradients that were left in the parameters' `grad`, with their fingerprints."""

    def backward(
        self, scaled: Tensor, context: AutocastContext, retain: bool, expose: bool
    ) -> list[Tensor | None]:
        """Return the gradient of each trainable parameter, or None for an unused one.

        With `expose`, the gradients also stay in `grad` until `clear`, which refuses any change to them.
        """
        self.refuse_foreign_gradients()
        if scaled.stop_gradient:
            return [None] * len(self._parameters)
        ours = set(map(id, self._parameters.values()))
        runs = [run for run in INSTALLED if run is not self._models and not run.in_program]
        # A generator's loss runs through the discriminator, whose own run must not find those gradients.
        others = {id(t): t for run in runs for t in run.parameters.values() if id(t) not in ours}
        borrowed = list(zip(others.values(), eager.take_gradients(list(others.values())), strict=True))
        context.in_backward = True
        try:
            with interception.activated(context):
                scaled.backward(retain_graph=retain)
        finally:
            gradients = self._take()
            for parameter, gradient in borrowed:
                eager.take_gradient(parameter)
                if gradient is not None:
                    eager.give_gradient(parameter, gradient)
        if expose:
            present = {name: gradient for name, gradient in gradients.items() if gradient is not None}
            self._exposed = {name: (g, numpy_kernels.fingerprint(g)) for name, g in present.items()}
            for name, gradient in present.items():
                eager.give_gradient(self._parameters[name], gradient)
        return list(gradients.values())

    def _take(self) -> dict[str, Tensor | None]:
        self._exposed = None
        return dict(zip(self._parameters, eager.take_gradients(list(self._parameters.values())), strict=True))

    def refuse_foreign_gradients(self) -> None:
        for name, gradient in self._take().items():
            if gradient is not None and gradient.numpy().any():  # Optimizer.clear_grad leaves zeros.
                raise refusals.foreign_gradient(name)

    def clear(self) -> None:
        exposed = self._exposed
        if exposed is None:
            self.refuse_foreign_gradients()
            return
        for name, now in self._take().items():
            ours, fingerprint = exposed.get(name, (None, None))
            changed = ours is not None and numpy_kernels.fingerprint(ours) != fingerprint
            is_replaced = now is not None and (ours is None or now.data_ptr() != ours.data_ptr())
            is_new = is_replaced and numpy_kernels.read(now).any()  # Optimizer.clear_grad leaves zeros.
            if changed or (is_new and numpy_kernels.fingerprint(now) != fingerprint):
                raise refusals.changed_gradient(name)


def scaled_loss(loss: Tensor, scale: Tensor) -> Tensor:
    with paddle.enable_grad():
        wide = "float64" if p.dtype_of(loss) == "float64" else "float32"
        return p.multiply(p.reshape(p.cast(loss, wide), ()), p.cast(scale, wide))
