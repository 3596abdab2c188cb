"""The settings and internals of dynamo and inductor."""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

_FRAMES_ABOVE_A_CALL = 16


@contextlib.contextmanager
def _switched_on(config: Any, name: str) -> Iterator[None]:
    """`config.patch` would do, but each use leaves a context variable behind for good."""
    before = getattr(config, name)
    try:
        setattr(config, name, True)
        yield
    finally:
        setattr(config, name, before)


def preserving_casts() -> Any:
    """Stop inductor from dropping half roundings between the operations that it fuses."""
    if "torch._dynamo" not in sys.modules:  # Then nothing is compiled, and the import takes a second.
        return contextlib.nullcontext()
    from torch._inductor import config

    return _switched_on(config, "emulate_precision_casts")


def can_trace_autograd() -> bool:
    """Whether dynamo can put a backward pass into the graph, and so a whole step. It can from torch 2.11."""
    from torch._dynamo import config

    return hasattr(config, "trace_autograd_ops")


def tracing_autograd() -> Any:
    """Let dynamo put `torch.autograd.grad` into the graph."""
    from torch._dynamo import config

    return _switched_on(config, "trace_autograd_ops")


def tracing_errors() -> tuple[type[Exception], ...]:
    """What a function compiled with `fullgraph=True` raises when dynamo cannot trace it."""
    from torch._dynamo import exc

    return exc.Unsupported, exc.UserError, exc.TorchRuntimeError, exc.FailOnRecompileLimitHit


def constant_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that importing dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def traced_only_with_its_caller(function: Any) -> Any:
    """Keep dynamo from compiling a function, or what it calls, when its caller runs eagerly after a graph break.

    Dynamo does not tell the getters of a tensor's attributes apart when they are arguments. So a function mode
    that was compiled alone for `x.device` would answer `x.shape` with the device.
    """
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    def unwatched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        before = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(before)

    frames.skip_code(unwatched.__code__)
    return unwatched


def traceable_attention() -> Any:
    """`multi_head_attention_forward` as a function that dynamo traces into.

    Dynamo puts torch's own, and the two helpers that hold its projections, into the graph whole, and a
    context would then miss the products inside.
    """
    scope = {k: v for k, v in vars(torch.nn.functional).items() if k != "__name__"}
    scope["has_torch_function"] = lambda tensors: False
    scope["_check_key_padding_mask"] = lambda *_: None  # untraceable; the view after it checks the size
    for name in ("_in_projection", "_in_projection_packed", "multi_head_attention_forward"):
        original = scope[name]
        scope[name] = types.FunctionType(original.__code__.replace(), scope, argdefs=original.__defaults__)
    return scope["multi_head_attention_forward"]


@constant_while_tracing
def is_in_subgraph() -> bool:
    """Whether dynamo is tracing a function that an operator takes, where it allows no side effect."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return not InstructionTranslator.current_tx().output.is_root_tracer()


def is_call_of_a_graph() -> bool:
    """Whether the call that a function mode is handling comes from a graph that AOTAutograd runs, as inductor's do."""
    frame: types.FrameType | None = sys._getframe(1)
    for _ in range(_FRAMES_ABOVE_A_CALL):
        if frame is None:
            break
        if frame.f_globals.get("__name__") == "torch._functorch._aot_autograd.utils":
            return True
        frame = frame.f_back
    return False


def is_at_work() -> bool:
    """Whether this thread is compiling. `is_compiling` answers for the whole process, or only in traced code."""
    guards = torch._guards
    return guards.TracingContext.try_get() is not None or guards.CompileContext.try_get() is not None
