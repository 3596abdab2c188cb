"""The backward pass: on the tape in dygraph, and as further operators in a program."""

from collections.abc import Mapping

import paddle

from ampbridge import AmpError
from ampbridge.backend import Tensor
from ampbridge_paddle.autocast import interception
from ampbridge_paddle.autocast.context import Region
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.model import RUNS, Models
from ampbridge_paddle.private import eager, ir
from ampbridge_paddle.private import primitives as p


def in_program(scaled: Tensor, parameters: list[Tensor]) -> list[Tensor | None]:
    live = [index for index, parameter in enumerate(parameters) if not parameter.stop_gradient]
    found = ir.gradients(scaled, [p.local(parameters[index]) for index in live]) if live else []
    with ir.updating():
        by_index = {index: p.detach(g) for index, g in zip(live, found, strict=True) if g is not None}
    return [by_index.get(index) for index in range(len(parameters))]


class Tape:
    """Uses `backward`, not `paddle.grad`: that one bypasses DataParallel's hooks and recomputed blocks."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._parameters = {w.name: t for w, t in models.parameters.items() if w.trainable}
        self._left: Mapping[str, tuple[Tensor, bytes]] | None = None
        """The gradients that the weights were left with, and their fingerprints."""

    def backward(self, scaled: Tensor, region: Region, retain: bool, leave: bool) -> list[Tensor | None]:
        """With `leave`, the weights share them until `clear`, so that a change to them can be refused."""
        self.refuse_foreign_gradients()
        if scaled.stop_gradient:
            return [None] * len(self._parameters)
        ours = set(map(id, self._parameters.values()))
        runs = [run for run in RUNS if run is not self._models and not run.in_program]
        # A generator's loss runs through the discriminator, whose own run must not find those gradients.
        others = {id(t): t for run in runs for t in run.parameters.values() if id(t) not in ours}
        borrowed = list(zip(others.values(), eager.take_gradients(list(others.values())), strict=True))
        region.in_backward = True
        try:
            with interception.switched(region):
                scaled.backward(retain_graph=retain)
        finally:
            gradients = self._take()
            for parameter, gradient in borrowed:
                eager.take_gradient(parameter)
                if gradient is not None:
                    eager.give_gradient(parameter, gradient)
        if leave:
            self._left = {
                name: (g, numpy_kernels.fingerprint(g)) for name, g in gradients.items() if g is not None
            }
            for name, (gradient, _) in self._left.items():
                eager.give_gradient(self._parameters[name], gradient)
        return list(gradients.values())

    def _take(self) -> dict[str, Tensor | None]:
        self._left = None
        return dict(zip(self._parameters, eager.take_gradients(list(self._parameters.values())), strict=True))

    def refuse_foreign_gradients(self) -> None:
        for name, gradient in self._take().items():
            if gradient is not None and gradient.numpy().any():  # Optimizer.clear_grad leaves zeros.
                raise AmpError(
                    f"{name!r} has a gradient from a loss that was never scaled. Use amp.backward(loss) in "
                    "place of loss.backward(). The gradients have been cleared."
                )

    def clear(self) -> None:
        left = self._left
        if left is None:
            self.refuse_foreign_gradients()
            return
        for name, now in self._take().items():
            ours, mark = left.get(name, (None, None))
            changed = ours is not None and numpy_kernels.fingerprint(ours) != mark
            if now is not None and (ours is None or now.data_ptr() != ours.data_ptr()):
                changed = changed or (
                    bool(numpy_kernels.read(now).any()) and numpy_kernels.fingerprint(now) != mark
                )
            if changed:
                raise AmpError(
                    f"The scaled gradient of {name!r} was changed after amp.backward, so this micro-batch is "
                    "dropped. Add losses with amp.backward, clip with Policy(clip_norm=...), edit "
                    "amp.gradients(), and leave the clearing to amp.update."
                )


def scaled_loss(loss: Tensor, scale: Tensor) -> Tensor:
    with paddle.enable_grad():
        wide = "float64" if p.dtype_of(loss) == "float64" else "float32"
        return p.multiply(p.reshape(p.cast(loss, wide), ()), p.cast(scale, wide))
