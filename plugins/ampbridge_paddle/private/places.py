"""Paddle's places: where a tensor lies, where new ones go, and what a device can do."""

import contextlib
import functools
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import paddle
from paddle.base import core, framework

from ampbridge.backend import Tensor
from ampbridge_paddle.scopes import Scope

Place: TypeAlias = Any
"""A place of one kind, such as `CUDAPlace(0)`. Much of Paddle refuses the general class that tensors give."""


def default() -> Place:
    """Return the place that `paddle.set_device` has chosen."""
    return framework._current_expected_place_()


def of(tensor: Tensor) -> Place:
    place = tensor.place
    if place.is_gpu_place():
        return core.CUDAPlace(place.gpu_device_id())
    if place.is_xpu_place():
        return core.XPUPlace(place.xpu_device_id())
    if place.is_custom_place():
        return core.CustomPlace(place.custom_device_type(), place.custom_device_id())
    return core.CPUPlace()


def device_name(place: Place) -> str:
    """Return the name by which `paddle.set_device` knows an accelerator."""
    kind = {core.CUDAPlace: "gpu", core.XPUPlace: "xpu"}.get(type(place)) or place.get_device_type()
    return f"{kind}:{place.get_device_id()}"


def is_cpu(place: Place) -> bool:
    return isinstance(place, core.CPUPlace)


def as_default(place: Place) -> AbstractContextManager[None]:
    """Make this the default place for the length of a block, for those parts of Paddle that take no other."""
    before = default()
    if str(before) == str(place):
        return contextlib.nullcontext()
    return Scope(lambda: framework._set_expected_place(place), lambda: framework._set_expected_place(before))


def supports(place: Place, dtype: str) -> bool:
    """Return whether Paddle's own AMP would use a half dtype on this accelerator."""
    is_supported = paddle.amp.is_float16_supported if dtype == "float16" else paddle.amp.is_bfloat16_supported
    try:
        return bool(is_supported(place))
    except TypeError:  # Older releases cannot ask a custom device.
        return has_kernel(place, "matmul", dtype)


@functools.cache
def _kernels() -> dict[str, list[str]]:
    return dict(core._get_registered_phi_kernels("function"))


def has_kernel(place: Place, name: str, dtype: str = "float32") -> bool:
    """Return whether a device has a kernel of its own. Otherwise Paddle would copy all to the CPU."""
    kinds = {core.CPUPlace: "CPU", core.CUDAPlace: "GPU", core.XPUPlace: "XPU"}
    kind = kinds.get(type(place)) or place.get_device_type()
    return any(key.startswith(f"({kind},") and key.endswith(f" {dtype})") for key in _kernels().get(name, ()))
