"""The passes of `amp.diagnose`: hooks that show it each layer, and keeping it from leaving any trace."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ampbridge.backend import Array, Casting, Probe, Side, Tensor, Verdict, nested_items
from ampbridge_torch.autocast.context import suspended
from ampbridge_torch.gradients import BackwardPass
from ampbridge_torch.model import Models
from ampbridge_torch.placement import save_generators
from ampbridge_torch.private import autograd
from ampbridge_torch.private.modules import own_buffers, saved_buffer_names
from ampbridge_torch.state.cells import to_numpy


def values_of(value: object) -> Array | None:
    is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
    return to_numpy(value) if is_plain else None


class LayerHooks:
    """Reports each call of a module to the probe."""

    def __init__(self, probe: Probe, device_type: str, removals: contextlib.ExitStack) -> None:
        self._probe, self._device_type, self._removals = probe, device_type, removals

    def attach(self, module: nn.Module, name: str, verdict: Verdict) -> None:
        before = functools.partial(self._before, name, verdict)
        self._removals.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
        self._removals.enter_context(module.register_forward_hook(functools.partial(self._after, name)))

    def _is_open(self) -> bool:
        return self._probe.is_open and not autograd.is_transforming()

    def _before(
        self, name: str, verdict: Verdict, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if not self._is_open():
            return None
        self._probe.enter(name, module, verdict == "deny")
        with suspended(self._device_type):
            # A view has a gradient of its own. Self-attention must still be given one tensor three times.
            views = {id(x): x.view_as(x) for x in (*args, *kwargs.values()) if _may_be_viewed(x)}
            args = tuple(views.get(id(x), x) for x in args)
            kwargs = {key: views.get(id(x), x) for key, x in kwargs.items()}
            self._show("input", (args, kwargs))
        return args, kwargs

    def _after(self, name: str, module: nn.Module, args: Any, result: Any) -> None:
        if self._is_open():
            with suspended(self._device_type):
                self._show("output", result)
            self._probe.leave(name)

    def _show(self, side: Side, values: Any) -> None:
        for _, tensor in nested_items(values):
            array = values_of(tensor)
            if array is not None and not tensor.is_complex():
                see_gradient = self._probe.see(side, array)
                if tensor.requires_grad:
                    hook = functools.partial(self._on_gradient, see_gradient)
                    self._removals.enter_context(tensor.register_hook(hook))

    def _on_gradient(self, see: Callable[[Array], None], gradient: torch.Tensor | None) -> None:
        with suspended(self._device_type):
            if (array := values_of(gradient)) is not None:
                see(array)


def _may_be_viewed(value: Any) -> bool:
    """A view would lose the attributes by which autocast knows a weight, and Keras a mask."""
    is_plain = type(value) is torch.Tensor and not vars(value) and torch.is_grad_enabled()
    return is_plain and bool(value.requires_grad and value.layout == torch.strided and not value.is_nested)


@contextlib.contextmanager
def keeping_buffers(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Put back the buffers that a forward pass rebinds, and the values of those that no checkpoint holds.

    Each layer's train or eval mode is put back too, since a loss function may switch it.
    """
    held = [(module, dict(own_buffers(module))) for module in modules]
    modes = [(module, module.training) for module, _ in held]
    others = (own[name] for module, own in held for name in own.keys() - saved_buffer_names(module))
    unsaved = {buffer: buffer.clone() for buffer in others if buffer is not None}
    try:
        yield
    finally:
        for module, is_training in modes:
            module.training = is_training
        for module, before in held:
            own_buffers(module).update(before)
        for buffer, value in unsaved.items():
            if (
                buffer.layout == torch.strided
                and buffer.shape == value.shape
                and not torch.equal(buffer, value)
            ):
                buffer.detach().copy_(value)


class TrialBackward(BackwardPass):
    """A backward pass that reduces nothing, and adds to the `.grad` of no tensor outside the run."""

    def __init__(self, models: Models) -> None:
        super().__init__(models, None, warns=False)

    def _backward(self, scaled: Tensor, casting: Casting, retain_graph: bool) -> None:
        others = {leaf: leaf.grad for leaf in autograd.leaves(scaled) if id(leaf) not in self._ours}
        try:
            for leaf in others:
                leaf.grad = None
            super()._backward(scaled, casting, retain_graph)
        finally:
            for leaf, gradient in others.items():
                leaf.grad = gradient


@contextlib.contextmanager
def without_collectives(wrappers: Sequence[Any]) -> Iterator[None]:
    """Have each DDP wrapper only call its module, since every process takes its own number of passes."""
    before = [vars(ddp).get("forward") for ddp in wrappers]
    try:
        for ddp in wrappers:
            ddp.forward = functools.partial(_on_own_device, ddp)
        yield
    finally:
        for ddp, forward in zip(wrappers, before, strict=True):
            del ddp.forward
            if forward is not None:
                ddp.forward = forward


def _on_own_device(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ddp.device_ids:
        (args, *_), (kwargs, *_) = ddp.to_kwargs(args, kwargs, ddp.device_ids[0])
    return ddp.module(*args, **kwargs)


def save_gradients(parameters: Iterable[nn.Parameter]) -> Callable[[], None]:
    held = {parameter: parameter.grad for parameter in parameters}

    def restore() -> None:
        for parameter, gradient in held.items():
            parameter.grad = gradient

    return restore


def save_all_generators(devices: Iterable[torch.device], modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that puts back the devices' generators, and those that the modules have as attributes."""
    own = [value for module in modules for value in vars(module).values() if type(value) is torch.Generator]
    restorers: list[Callable[[], object]] = [
        *map(save_generators, devices),
        *(functools.partial(g.set_state, g.get_state()) for g in own),
    ]

    def restore() -> None:
        for restorer in restorers:
            restorer()

    return restore
