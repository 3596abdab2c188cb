"""The device's kernels. Each runs the CPU's kernel on the same memory."""

import contextlib

import torch

from simulated_cuda import costs, records

_across, _follow = torch.ops.simulated_cuda.across.default, torch.ops.simulated_cuda.follow.default
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")
_refused = set()


@contextlib.contextmanager
def without_float64():
    """Inside the block the device refuses float64, as Apple's MPS does."""
    _refused.add(torch.float64)
    try:
        yield
    finally:
        _refused.discard(torch.float64)


class _Call:
    """Moves one call's operands to the host, and its results back."""

    def __init__(self):
        self.twins, self.on_host, self.made = {}, [], []

    def lowered(self, value):
        if isinstance(value, torch.Tensor):
            if not value.is_cuda:
                self.on_host.append(value)
                return value
            twin = _across(value)
            self.twins[id(twin)] = twin, value
            return twin
        if isinstance(value, list | tuple):
            return [self.lowered(item) for item in value]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def raised(self, value):
        if isinstance(value, list | tuple):
            return type(value)(self.raised(item) for item in value)
        if not isinstance(value, torch.Tensor) or any(value is tensor for tensor in self.on_host):
            return value
        if id(value) in self.twins:
            _follow(self.twins[id(value)][1], value)
            return self.twins[id(value)][1]
        if value.dtype in _refused:
            raise TypeError(f"Cannot convert a tensor to {value.dtype}, which this device does not support.")
        self.made.append(value)
        return _across(value)


def _widen_for_softmax(operands):
    """Only CUDA's kernels take half values in and give float32 out."""
    if operands["half_to_float"]:
        return {**operands, "self": operands["self"].float(), "half_to_float": False}
    return operands


def _run(operator, name, operands):
    if name in ("_softmax", "_log_softmax"):
        return operator(**_widen_for_softmax(operands))
    if name in ("_softmax_backward_data", "_log_softmax_backward_data") and "grad_input" not in operands:
        wide = operands["grad_output"].dtype
        return operator(**{**operands, "input_dtype": wide}).to(operands["input_dtype"])
    return operator(**operands)


def _kernel(operator):
    name, schema = operator.overloadpacket.__name__, operator._schema
    names = [argument.name for argument in schema.arguments]

    def view(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            return operator.redispatch(_CPU_KEYS, *args, **kwargs)

    def compute(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            call, given = _Call(), dict(zip(names, args, strict=False)) | kwargs
            operands = {key: call.lowered(value) for key, value in given.items()}
            costs.check(name, operands, call.on_host)
            with torch._C._DisableAutocast():
                result = call.raised(_run(operator, name, operands))
            if records.is_recording():
                costs.account(name, schema, operands, call.on_host, call.made)
            return result

    return view if operator.is_view or name == "set_" else compute


def register():
    """Serve every operator that has a CPU kernel of its own. torch decomposes the others into those."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full_name = qualified.partition("::")
        name, _, overload = full_name.partition(".")
        if namespace != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        is_listwise = name.startswith("_foreach") and name != "_foreach_mm"
        if (
            has_kernel(qualified, "CPU")
            or is_listwise
            or full_name in ("copy_", "convolution", "convolution_backward")
        ):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            _library.impl(full_name, _kernel(operator), "CUDA")
