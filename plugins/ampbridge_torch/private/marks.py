"""Flags on tensors, eagerly and while dynamo traces.

Eagerly a flag is an attribute. Old releases of dynamo cannot give every tensor one, so a traced tensor has its
flags on its node in the graph. It gets the attribute too where it can, since only that outlives a graph break.
"""

import threading
from typing import Any

import torch

from ampbridge_torch.private.compiler import constant_while_tracing

_ANSWER = threading.local()
"""A function that dynamo runs at compile time cannot return a value, and leaves it here."""


@constant_while_tracing
def _answer() -> bool:
    return bool(_ANSWER.value)


def _meta(frame: Any) -> tuple[dict[str, Any], str]:
    return frame.get_local("tensor").as_proxy().node.meta, frame.get_local("name").as_python_constant()


def _write(frame: Any) -> None:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    meta, name = _meta(frame)
    meta[name] = True
    variable = frame.get_local("tensor")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _ANSWER.value = InstructionTranslator.current_tx().output.side_effects.is_attribute_mutation(variable)


def _read(frame: Any) -> None:
    meta, name = _meta(frame)
    _ANSWER.value = name in meta


def _may_have_attributes(frame: Any) -> None:
    """Old releases cannot guard on an attribute of `weight.T`."""
    variable = frame.get_local("tensor")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _ANSWER.value = variable.source is None or variable.as_proxy().node.op in ("placeholder", "get_attr")


def mark_in_graph(tensor: torch.Tensor, name: str) -> bool:
    """Flag a traced tensor's node. Return whether the tensor could have an attribute as well."""
    from torch._dynamo.comptime import comptime

    comptime(_write)
    return bool(_answer())


def is_marked_in_graph(tensor: torch.Tensor, name: str) -> bool:
    from torch._dynamo.comptime import comptime

    comptime(_read)
    return bool(_answer())


def mark(tensor: torch.Tensor, name: str) -> None:
    if not torch.compiler.is_dynamo_compiling() or mark_in_graph(tensor, name):
        setattr(tensor, name, True)


def is_marked(tensor: torch.Tensor, name: str) -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return hasattr(tensor, name)
    from torch._dynamo.comptime import comptime

    if is_marked_in_graph(tensor, name):
        return True
    comptime(_may_have_attributes)
    return _answer() and hasattr(tensor, name)
