"""The passes of `amp.diagnose`: hooks that show it each layer."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import paddle

from ampbridge.backend import Array, Probe, Side, Tensor, Verdict, nested_items
from ampbridge_paddle.autocast import interception
from ampbridge_paddle.private import eager, places
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.state import to_numpy


def values_of(value: Any) -> Array | None:
    return to_numpy(value) if p.is_eager(value) and value.is_dense() and eager.is_built(value) else None


class LayerHooks:
    """Reports each call of a layer to the probe. Paddle's hooks are given no keyword arguments."""

    def __init__(self, probe: Probe, removals: contextlib.ExitStack) -> None:
        self._probe, self._removals = probe, removals

    def attach(self, layer: Any, name: str, verdict: Verdict) -> None:
        before, after = functools.partial(self._before, name, verdict), functools.partial(self._after, name)
        self._removals.callback(layer.register_forward_pre_hook(before).remove)
        self._removals.callback(layer.register_forward_post_hook(after).remove)

    def _is_open(self) -> bool:
        return self._probe.is_open and bool(paddle.in_dynamic_mode())

    def _before(self, name: str, verdict: Verdict, layer: Any, inputs: Any) -> Any:
        if not self._is_open():
            return None
        self._probe.enter(name, layer, verdict == "deny")
        with interception.activated(None):
            # A view has a gradient of its own. It would lose the attributes by which autocast knows a weight.
            views = {id(x): p.view(x) for x in inputs if _has_history(x) and not x.__dict__}
            inputs = tuple(views.get(id(x), x) for x in inputs)
        self._show("input", inputs)
        return inputs

    def _after(self, name: str, layer: Any, inputs: Any, result: Any) -> None:
        if self._is_open():
            self._show("output", result)
            self._probe.leave(name)

    def _show(self, side: Side, values: Any) -> None:
        with interception.activated(None):
            for _, tensor in nested_items(values):
                array = values_of(tensor)
                if array is not None and array.dtype.kind != "c":
                    see_gradient = self._probe.see(side, array)
                    if _has_history(tensor):  # A leaf would keep its hook.
                        tensor.register_hook(functools.partial(_on_gradient, see_gradient))


def _has_history(value: Any) -> bool:
    is_recorded = type(value) is paddle.Tensor and not value.stop_gradient and paddle.is_grad_enabled()
    return is_recorded and bool(value.is_dense() and not value.is_leaf)


def _on_gradient(see: Callable[[Array], None], gradient: Tensor) -> None:
    with interception.activated(None):
        if (array := values_of(gradient)) is not None:
            see(array)


@contextlib.contextmanager
def keeping_buffers(layers: Iterable[Any]) -> Iterator[None]:
    """Put back the buffers that a forward pass rebinds, and the values of those that no checkpoint holds.

    Each layer's train or eval mode is put back too, since a loss function may switch it.
    """
    modes = [(layer, layer.training) for layer in layers]
    held = [(layer, n, b) for layer, _ in modes for n, b in layer.named_buffers(include_sublayers=False)]
    others = (buffer for layer, name, buffer in held if name not in eager.own_buffers(layer))
    unsaved = [(buffer, buffer.detach().clone()) for buffer in others if eager.is_built(buffer)]
    try:
        yield
    finally:
        for layer, is_training in modes:
            layer.training = is_training
        for layer, name, buffer in held:
            eager.rebind_buffer(layer, name, buffer)
        for buffer, value in unsaved:
            eager.set_storage(buffer, value)


def save_gradients(parameters: Sequence[Tensor]) -> Callable[[], None]:
    held = zip(parameters, eager.read_gradients(parameters), strict=True)
    copies = [(parameter, gradient.clone()) for parameter, gradient in held if gradient is not None]

    def restore() -> None:
        for parameter, gradient in copies:
            eager.give_gradient(parameter, gradient)

    return restore


def save_generators(place: places.Place) -> Callable[[], None]:
    devices = ["cpu"] if places.is_cpu(place) else ["cpu", places.device_name(place)]
    states = {device: paddle.get_rng_state(device) for device in devices}

    def restore() -> None:
        current = paddle.get_device()
        for device, state in states.items():
            with contextlib.ExitStack() as stack:  # Paddle 3.0 fails on `set_rng_state(state, device)`.
                if device != current:
                    stack.callback(paddle.set_device, current)
                    paddle.set_device(device)
                paddle.set_rng_state(state)

    return restore
