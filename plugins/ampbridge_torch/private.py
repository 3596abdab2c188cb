"""Every use of PyTorch's private API. tests/plugins/torch/test_private_api.py notices when one changes."""

import contextlib
import sys
import types
from contextlib import AbstractContextManager
from typing import Any

import torch


def function_modes() -> list[Any]:
    """This thread's TorchFunctionModes, innermost last. Autograd carries them into its own threads."""
    return list(torch.overrides._get_current_function_mode_stack())


def version_of(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to a tensor."""
    return int(tensor._version)


def base_of(tensor: torch.Tensor) -> Any:
    """The tensor that this one is a view of, or None."""
    return tensor._base


def saved_buffer_names(module: torch.nn.Module) -> list[str]:
    """A module's own buffers that its state dict holds, those that are None for now included."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def own_parts(module: torch.nn.Module, children_only: bool) -> tuple[Any, ...]:
    """A module's children and parameters. FSDP2 swaps the parameters as it gathers them."""
    children = module._modules.values()
    return (*children,) if children_only else (*children, *module._parameters.values())


def takes_skip_flag(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `step` reads the attribute `found_inf` on the device, as it does for GradScaler."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def unwrap_compiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `torch.compile(module)`."""
    return getattr(model, "_orig_mod", model)


def keeping_roundings() -> AbstractContextManager[Any]:
    """Stop inductor from dropping half roundings between the operations that it fuses."""
    if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and the import takes a second.
        return contextlib.nullcontext()
    from torch._inductor import config

    patch: AbstractContextManager[Any] = config.patch(emulate_precision_casts=True)
    return patch


def tracing_autograd() -> AbstractContextManager[Any]:
    """Let dynamo put `torch.autograd.grad` into the graph."""
    from torch._dynamo import config

    patch: AbstractContextManager[Any] = config.patch(trace_autograd_ops=True)
    return patch


def tracing_errors() -> tuple[type[Exception], ...]:
    """What a function compiled with `fullgraph=True` raises when dynamo cannot trace it."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.UserError, exc.TorchRuntimeError, exc.FailOnRecompileLimitHit


def plain_results() -> Any:
    """The `__torch_function__` of a tensor subclass whose operations give ordinary tensors."""
    return torch._C._disabled_torch_function_impl


def constant_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def see_through_attention() -> Any:
    """`multi_head_attention_forward` as a function that dynamo traces into.

    Dynamo puts torch's own, and the two helpers that hold its projections, into the graph whole, and a
    region would then miss the products inside.
    """
    scope = {k: v for k, v in vars(torch.nn.functional).items() if k != "__name__"}
    scope["has_torch_function"] = lambda tensors: False
    scope["_check_key_padding_mask"] = lambda *_: None  # untraceable; the view after it checks the size
    for name in ("_in_projection", "_in_projection_packed", "multi_head_attention_forward"):
        original = scope[name]
        scope[name] = types.FunctionType(original.__code__.replace(), scope, argdefs=original.__defaults__)
    return scope["multi_head_attention_forward"]


def flatten_all(tensors: list[torch.Tensor]) -> torch.Tensor:
    """`cat` of flattened tensors, with no Python call for each. Of a single one it is a view."""
    return torch._C._nn.flatten_dense_tensors(tensors)


def unflatten_all(vector: torch.Tensor, like: list[torch.Tensor]) -> list[torch.Tensor]:
    """Views of a vector's parts, shaped as these tensors are."""
    return list(torch._C._nn.unflatten_dense_tensors(vector, like))


def add_all(*pair: list[torch.Tensor], factor: float) -> None:
    """Add each tensor of the second list, times `factor`, to its partner in the first."""
    torch._foreach_add_(*pair, alpha=factor)


def zero_all(tensors: list[torch.Tensor]) -> None:
    torch._foreach_zero_(tensors)


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def norms(tensors: list[torch.Tensor], order: float, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A vector of the norms of tensors of one type, in one kernel on CUDA."""
    return torch.stack(torch._foreach_norm(tensors, order, dtype))


def fused_adam(decoupled: bool, *tensors: list[torch.Tensor], **settings: Any) -> None:
    """The kernel of `torch.optim.Adam(fused=True)`, on (weights, gradients, m, v, step numbers)."""
    kernel = torch._fused_adamw_ if decoupled else torch._fused_adam_
    kernel(*tensors[:4], [], tensors[4], amsgrad=False, maximize=False, **settings)


def expect_every_gradient(ddp: Any, output: torch.Tensor) -> None:
    """Have DDP reduce in the next backward pass, whether or not its own `forward` ran on this replica."""
    ddp.reducer._rebuild_buckets()
    ddp.reducer.prepare_for_backward([output])
