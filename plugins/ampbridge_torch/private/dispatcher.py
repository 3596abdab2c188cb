"""A dispatch key of our own, just above those of `torch.autocast`.

A kernel at this key runs only in a thread that has switched the key on, so no kernel of torch's is replaced and
nobody else pays for ours. Autograd carries the switch into its own threads, and torch turns it off wherever it
turns off all autocasting, as around compiled code.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

_C: Any = torch._C
_NAME = "AutocastPrivateUse1"
_KEY = getattr(_C.DispatchKey, _NAME)
_SLOT = "ampbridge"

set_skipped = functools.partial(_C._dispatch_tls_set_dispatch_key_excluded, _KEY)
"""Have this thread's calls pass our kernels by, or stop that."""
is_skipped = functools.partial(_C._dispatch_tls_is_dispatch_key_excluded, _KEY)
skipping = functools.partial(_C._ExcludeDispatchKeyGuard, _C.DispatchKeySet(_KEY))
"""A block whose calls pass our kernels by."""
without_autocast = _C._DisableAutocast
"""A block in which neither our kernels nor those of `torch.autocast` run, on any device."""
owner = functools.partial(_C._get_obj_in_tls, _SLOT)
"""The object for which this thread has switched the key on. Only a kernel may ask."""
is_inside_kernel = functools.partial(
    _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.ADInplaceOrView
)
"""Whether the call comes from the kernel of another operator, which counts on the types that it asks for."""

Kernel = Callable[..., Any]


@functools.cache
def _stash_steals() -> bool:
    """Old releases count no reference for a stashed object, and yet drop one when it is replaced."""
    witness = ctypes.py_object(object())
    ctypes.pythonapi.Py_IncRef(witness)
    references = sys.getrefcount(witness.value)
    _C._stash_obj_in_tls(f"{_SLOT}.witness", witness.value)
    return sys.getrefcount(witness.value) == references


def _stash(value: object) -> None:
    if _stash_steals():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    _C._stash_obj_in_tls(_SLOT, value)


class Switch(NamedTuple):
    """The state of the key in one thread."""

    owner: Any
    skipped: bool

    def apply(self) -> None:
        if self.owner is not None:
            _stash(self.owner)
        _C._dispatch_tls_set_dispatch_key_included(_KEY, self.owner is not None)
        set_skipped(self.skipped)
        if self.owner is None and _C._is_key_in_tls(_SLOT):
            _stash(None)


def switch() -> Switch:
    is_on = _C._dispatch_tls_is_dispatch_key_included(_KEY) and _C._is_key_in_tls(_SLOT)
    return Switch(owner() if is_on else None, is_skipped())


class Operator(NamedTuple):
    """One overload of an `aten` operator."""

    name: str
    overload: str
    outs: tuple[str, ...]
    """Its arguments that take results."""

    @property
    def full_name(self) -> str:
        return f"aten::{self.name}.{self.overload}".removesuffix(".")

    def packet(self) -> Any:
        """The function that chooses among all the overloads."""
        return getattr(torch.ops.aten, self.name)

    def function(self) -> Kernel:
        """The overload as a function that takes whatever a kernel is given."""
        overload = getattr(self.packet(), self.overload or "default")

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                return overload._op(*args, **kwargs)
            except RuntimeError as error:
                if "Expected a value of type 'Tensor'" not in str(error):
                    raise
            # torch has made a tensor of a number, which comes to Python as the number again.
            pairs = zip(args, overload._schema.arguments, strict=False)
            return overload._op(*[_as_declared(value, argument) for value, argument in pairs], **kwargs)

        return call

    def has_autocast_kernel(self, device_type: str) -> bool:
        """Whether `torch.autocast` has a rule for it on a `cpu` or on `cuda`."""
        key = f"Autocast{device_type.upper()}"
        return bool(_C._dispatch_has_kernel_for_dispatch_key(self.full_name, key))


def _as_declared(value: Any, argument: Any) -> Any:
    if not isinstance(value, int | float | complex) or not isinstance(argument.type, torch.TensorType):
        return value
    return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu")


def operators() -> Iterator[Operator]:
    for full_name in _C._dispatch_get_all_op_names():
        qualified, _, overload = full_name.partition(".")
        if qualified.startswith("aten::"):
            try:
                schema = _C._dispatch_find_schema_or_throw(qualified, overload).schema()
            except RuntimeError:  # It has kernels and no schema.
                continue
            outs = [argument.name for argument in schema.arguments if argument.is_out]
            yield Operator(qualified.removeprefix("aten::"), overload, tuple(outs))


def is_free() -> bool:
    """The key is meant for a device that torch does not know, whose library may have kernels there."""
    is_named = _C._get_privateuse1_backend_name() != "privateuseone"
    return not is_named and not _C._dispatch_has_backend_fallback(_KEY)


def open_key() -> object:
    """Let the operators that have no kernel at the key pass it, for as long as the result is kept."""
    # Operators that take functions, such as `cond` and `flex_attention`, are dispatched in Python.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for operator in list(torch._ops._higher_order_ops.values()):
        operator.fallthrough(_KEY)
    library = _C._dispatch_library("IMPL", "_", _NAME, __file__, 0)
    library.fallback(_KEY, torch.library.fallthrough_kernel, False)
    return library


def register(kernels: Mapping[str, Kernel]) -> object:
    """Register kernels by the full names of their operators, for as long as the result is kept.

    `torch.library.Library` keeps records of its own, which an interrupt could leave wrong for good.
    """
    library = _C._dispatch_library("IMPL", "aten", _NAME, __file__, 0)
    for name, kernel in kernels.items():
        library.impl(name, _KEY, kernel, False)
    return library
