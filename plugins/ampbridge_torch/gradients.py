"""The scaled backward pass, and the guard on the `.grad` attributes that it leaves on the parameters."""

import contextlib
import threading
import warnings

import torch

from ampbridge.backend import Casting, Tensor, refusals
from ampbridge_torch.kernels.chunks import without_aliasing
from ampbridge_torch.model import RUNS, RUNS_LOCK, Models
from ampbridge_torch.private import autograd
from ampbridge_torch.private.tensors import any_gradient_hooks, has_gradient_hooks, version_of
from ampbridge_torch.replicas.base import TorchReplicas
from ampbridge_torch.state.scaled import guard

_Borrowed = list[tuple[Models, int, list[tuple[torch.Tensor, Tensor]]]]
"""Other runs, each with its count of `claims` and the gradients that its parameters had."""


class BackwardPass:
    """Takes the gradients of one run's trainable parameters. `warns` says whether a hook needs a warning."""

    def __init__(self, models: Models, replicas: TorchReplicas | None, warns: bool) -> None:
        self._models, self._replicas, self.warns = models, replicas, warns
        self._trainable = {w.name: p for w, p in models.parameters.items() if w.trainable}
        self._ours = set(map(id, self._trainable.values()))
        self._seeks_strangers = warns and replicas is None  # FSDP2's forward pass has parameters of its own.
        self._stamps: list[tuple[int, int] | None] | None = None
        """The identity and version of each `.grad` as the last backward pass left it, if the user can reach it."""

    def hooked(self) -> str | None:
        """The name of a parameter that has a gradient hook of the user's, if one has."""
        if not any_gradient_hooks(self._trainable.values()):
            return None
        ours = int(self._replicas is not None)
        return next((name for name, p in self._trainable.items() if has_gradient_hooks(p, ours)), None)

    def warn_of_hooks(self) -> None:
        if self.warns and (name := self.hooked()) is not None:
            self.warns = False
            warnings.warn(refusals.scaled_hook(name), stacklevel=2)

    def _warn_of_strangers(self, loss: Tensor) -> None:
        """Look once for a parameter of no run, such as a learned temperature, that the loss depends on."""
        self._seeks_strangers = False
        with RUNS_LOCK:
            known = {parameter for run in RUNS for parameter in run.parameters.values()}
        for leaf in autograd.leaves(loss):
            if isinstance(leaf, torch.nn.Parameter) and leaf not in known:
                warnings.warn(refusals.scaled_stranger(leaf), stacklevel=2)
                return

    def run(
        self, loss: Tensor, scale: Tensor, casting: Casting, retain_graph: bool, *, exposed: bool
    ) -> list[Tensor | None]:
        """Return the dense gradient of `loss * scale` for each trainable parameter, or None if it is unused.

        `exposed` means that the user's code runs next, while the parameters hold the scaled gradients.
        """
        parameters = list(self._trainable.values())
        if not torch.compiler.is_compiling():
            self.refuse_unscaled_gradients()
            self.warn_of_hooks()
            if self._seeks_strangers:
                self._warn_of_strangers(loss)
        if not loss.requires_grad and self._replicas is None:
            return [None] * len(parameters)
        with torch.enable_grad():
            scaled = loss.to(torch.promote_types(loss.dtype, torch.float32)).sum() * scale
        if torch.compiler.is_compiling():
            live = [p for p in parameters if p.requires_grad]
            found = dict(zip(live, torch.autograd.grad(scaled, live, allow_unused=True), strict=True))
            return [_dense(found.get(p)) for p in parameters]
        self._backward(scaled, casting, retain_graph)
        gradients = [p.grad for p in parameters] if self._replicas is None else self._replicas.gradients()
        gradients = without_aliasing([g if g is None or not g.is_sparse else _dense(g) for g in gradients])
        for parameter in parameters if exposed else ():
            guard(parameter)
        self._stamps = [_stamp(p.grad) for p in parameters] if exposed else []
        return gradients

    def _backward(self, scaled: Tensor, casting: Casting, retain_graph: bool) -> None:
        """Call `backward`, because `autograd.grad` bypasses DDP's hooks and re-entrant checkpoints."""
        # A generator's loss runs through the discriminator, whose own run must not find those gradients.
        borrowed: _Borrowed = []
        try:
            self._models.claim_gradients()
            with RUNS_LOCK:
                self._borrow(borrowed)
            with contextlib.ExitStack() as stack:
                for manager in self._models.blocks.backward(casting):
                    stack.enter_context(manager)
                if self._replicas is None:
                    scaled.backward(retain_graph=retain_graph)
                else:
                    self._replicas.differentiate(scaled, retain_graph)
            _give_back(borrowed)
        except BaseException as error:
            _give_back(borrowed)
            self._drop()
            if isinstance(error, RuntimeError):
                self._models.blocks.after_backward_error(error)
            raise

    def _borrow(self, borrowed: _Borrowed) -> None:
        """Take the gradients off other runs' parameters, unless another thread is at work on those."""
        for run in list(RUNS):  # Another thread may collect one meanwhile.
            if run is not self._models and run.gradients_thread in (None, threading.get_ident()):
                gradients = [(p, p.grad) for p in run.parameters.values() if id(p) not in self._ours]
                borrowed.append((run, run.claims, gradients))
                for parameter, gradient in gradients:
                    if gradient is not None:
                        parameter.grad = None

    def _drop(self) -> None:
        self._stamps = None
        for parameter in self._trainable.values():
            parameter.grad = None
        self._models.gradients_thread = None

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
        pairs = zip(self._stamps, self._trainable.items(), strict=False)
        changed = [name for stamp, (name, parameter) in pairs if _stamp(parameter.grad) != stamp]
        self._drop()
        if changed:
            raise refusals.changed_gradient(changed[0])


def _give_back(borrowed: _Borrowed) -> None:
    with RUNS_LOCK:
        for run, count, gradients in borrowed:
            if run.claims == count:  # Otherwise another thread has begun a pass of that run.
                for parameter, gradient in gradients:
                    if parameter.grad is not gradient:
                        parameter.grad = gradient


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    return None if gradient is None else (id(gradient), version_of(gradient))


def _dense(gradient: Tensor | None) -> Tensor | None:
    """Make a sparse gradient dense, summing its repeated rows in float32."""
    return gradient.float().to_dense() if gradient is not None and gradient.is_sparse else gradient
