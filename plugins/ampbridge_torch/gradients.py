"""The scaled backward pass, and the guard on the `.grad` attributes that it leaves on the parameters."""

import torch

from ampbridge.backend import Casting, Tensor, refusals
from ampbridge_torch.kernels.chunks import without_aliasing
from ampbridge_torch.model import RUNS, Models
from ampbridge_torch.private import compiler
from ampbridge_torch.private.tensors import version_of
from ampbridge_torch.replicas.base import TorchReplicas


class BackwardPass:
    """Takes the gradients of one run's trainable parameters."""

    def __init__(self, models: Models, replicas: TorchReplicas | None) -> None:
        self._models, self._replicas = models, replicas
        self._trainable = {w.name: p for w, p in models.parameters.items() if w.trainable}
        self._stamps: list[tuple[int, int] | None] | None = None
        """The identity and version of each `.grad` as the last backward pass left it."""

    def run(self, loss: Tensor, scale: Tensor, casting: Casting, retain_graph: bool) -> list[Tensor | None]:
        """Return the dense gradient of `loss * scale` for each trainable parameter, or None if it is unused."""
        parameters = list(self._trainable.values())
        if not torch.compiler.is_compiling():
            self.refuse_unscaled_gradients()
        if not loss.requires_grad and self._replicas is None:
            return [None] * len(parameters)
        with torch.enable_grad():
            scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)).sum() * scale
        if torch.compiler.is_compiling():
            live = [p for p in parameters if p.requires_grad]
            found = dict(zip(live, torch.autograd.grad(scaled, live, allow_unused=True), strict=True))
            return [_dense(found.get(p)) for p in parameters]
        self._backward(scaled, casting, retain_graph)
        gradients = [p.grad for p in parameters]
        self._stamps = [_stamp(gradient) for gradient in gradients]
        if self._replicas is not None:
            gradients = self._replicas.gradients()
        return without_aliasing([_dense(gradient) for gradient in gradients])

    def _backward(self, scaled: Tensor, casting: Casting, retain_graph: bool) -> None:
        """Call `backward`, because `autograd.grad` bypasses DDP's hooks and re-entrant checkpoints."""
        others = [p for run in RUNS if run is not self._models for p in run.parameters.values()]
        ours = set(self._trainable.values()) if others else set()
        # A generator's loss runs through the discriminator, whose own run must not find those gradients.
        borrowed = [(p, p.grad) for p in others if p not in ours]
        for parameter, _ in borrowed:
            parameter.grad = None
        try:
            with compiler.preserving_casts(), self._models.autocast_context(casting):
                if self._replicas is None:
                    scaled.backward(retain_graph=retain_graph)
                else:
                    self._replicas.differentiate(scaled, retain_graph)
        except BaseException:
            self._drop()
            raise
        finally:
            for parameter, gradient in borrowed:
                parameter.grad = gradient

    def _drop(self) -> None:
        self._stamps = None
        for parameter in self._trainable.values():
            parameter.grad = None

    def refuse_unscaled_gradients(self) -> None:
        """Raise if the user's own `loss.backward()` has left a gradient on a parameter."""
        for name, parameter in self._trainable.items():
            if parameter.grad is not None:
                self._drop()
                raise refusals.foreign_gradient(name)

    def clear(self) -> None:
        """Take the gradients off the parameters, and raise if the user has changed one since `run`."""
        if self._stamps is None:
            self.refuse_unscaled_gradients()
            return
        now = [_stamp(parameter.grad) for parameter in self._trainable.values()]
        changed = [name for name, a, b in zip(self._trainable, self._stamps, now, strict=True) if a != b]
        self._drop()
        if changed:
            raise refusals.changed_gradient(changed[0])


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), version_of(gradient))


def _dense(gradient: Tensor | None) -> Tensor | None:
    """Make a sparse gradient dense, summing its repeated rows in float32."""
    return gradient.float().to_dense() if gradient is not None and gradient.is_sparse else gradient
