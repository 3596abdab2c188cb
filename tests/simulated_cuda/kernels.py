"""The device's kernels. Each runs the CPU's kernel on the same memory."""

import contextlib
import itertools

import torch

from simulated_cuda import costs, records

_across, _follow = torch.ops.simulated_cuda.across.default, torch.ops.simulated_cuda.follow.default
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_library = torch.library.Library("aten", "IMPL")
_own_library = torch.library.Library("simulated_cuda", "IMPL")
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


def _hidden_from_dynamo(kernel):
    """After a graph break it would trace the kernel, as it does any Python that it finds running."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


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
    if name == "histc" and not operands["self"].is_floating_point():  # Only CUDA's kernel takes integers.
        return operator(**{**operands, "self": operands["self"].double()}).to(operands["self"].dtype)
    if name == "embedding_dense_backward" and operands["grad_output"].element_size() == 2:
        gradient = operands["grad_output"]  # CUDA's kernel adds in float32.
        return operator(**{**operands, "grad_output": gradient.float()}).to(gradient.dtype)
    if name.startswith(("remainder", "bitwise_")) and isinstance(operands.get("other"), int | float):
        # A number that torch has wrapped in a tensor arrives bare.
        return operator.overloadpacket(**operands)
    return operator(**operands)


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    gates = from_input + from_state
    keep_new, keep_old, new, show = (gates if input_bias is None else gates + input_bias + state_bias).chunk(
        4, 1
    )
    cell = keep_old.sigmoid() * cell + keep_new.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates.detach()


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    if input_bias is not None:
        from_input, from_state = from_input + input_bias, from_state + state_bias
    (a, b, c), (x, y, z) = from_input.chunk(3, 1), from_state.chunk(3, 1)
    new = (c + (a + x).sigmoid() * z).tanh()
    return new + (b + y).sigmoid() * (state - new), from_input.detach()


def _fused(cell):
    """Only CUDA has these kernels. They take one type, and no autocast reaches inside them."""

    def kernel(*operands):
        if len({operand.dtype for operand in operands if operand is not None}) > 1:
            raise RuntimeError("The operands of a fused recurrent cell must have the same dtype")
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            return cell(*operands)

    return kernel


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

    return _hidden_from_dynamo(view if operator.is_view or name == "set_" else compute)


def register():
    """Serve every operator that has a CPU kernel of its own. torch decomposes the others into those."""
    for name, key in itertools.product(("across", "follow"), ("Conjugate", "Negative")):
        _own_library.impl(name, torch.library.fallthrough_kernel, key)
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith(("aten::_use_cudnn_ctc_loss", "aten::_use_miopen_ctc_loss")):
            _library.impl(qualified, lambda *_: False, "CUDA")
    _library.impl("_thnn_fused_lstm_cell", _fused(_lstm_cell), "AutogradCUDA")
    _library.impl("_thnn_fused_gru_cell", _fused(_gru_cell), "AutogradCUDA")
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
