"""Giving one of a program's matrix products gradients of our own.

PIR asks `call_vjp` for each operator's gradients, so that is stood in for. In the legacy IR, the operator of the
gradients is replaced after the backward pass has been appended.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import paddle
from paddle.base import core

from ampbridge.backend import Tensor
from ampbridge_paddle.private import ir
from ampbridge_paddle.private.operators import in_legacy_ir
from ampbridge_paddle.scopes import overriding

ENTRY = core, "call_vjp"
ORIGINAL = getattr(*ENTRY)


class Backward(NamedTuple):
    """What a rule is given."""

    gradient: Tensor
    wanted: Sequence[bool]
    """For each of the two operands, whether it needs a gradient."""
    fetch: Callable[[Tensor], Tensor]
    """Gives a value of the forward pass as the backward pass has it, which in a loop or a branch is a copy."""
    is_last: bool
    """Whether these gradients will not be differentiated in their turn."""


Rule = Callable[[Backward], Sequence[Tensor | None]]


class _Thread(threading.local):
    is_last = False


_thread = _Thread()


def _notes(title: str) -> dict[object, Any]:
    notes: dict[object, Any] = vars(paddle.static.default_main_program()).setdefault(
        f"_ampbridge_{title}", {}
    )
    return notes


def replace(result: Tensor, rule: Rule) -> None:
    """Have `rule` append the gradients of the `matmul` that made `result`."""
    _notes("rules")[(*result.op.input("X"), *result.op.input("Y")) if in_legacy_ir() else result.id] = rule


def for_the_step() -> AbstractContextManager[None]:
    """Say, for the length of a block, that the gradients which are appended are not differentiated."""
    return overriding(_thread, is_last=True)


def by_rules(op: Any, inputs: Any, outputs: Any, gradients: Any, stopped: Any) -> Any:
    """Stand in for `ENTRY`."""
    rule = _notes("rules").get(op.result(0).id) if op.name() == "pd_op.matmul" else None
    copies = _notes("copies")
    if rule is not None:
        wanted = [not flag for (flag,) in stopped]
        step = Backward(gradients[0][0], wanted, lambda x: copies.get(x.id, x), _thread.is_last)
        with ir.sharing_briefly():
            return [[found] for found in rule(step)]
    found = ORIGINAL(op, inputs, outputs, gradients, stopped)
    if op.name() == "cf.tuple_push" and _notes("rules"):
        copies.update((value[0].id, copy[0]) for value, copy in zip(inputs[1:], found[1:], strict=True))
    return found


def apply_in_legacy_ir() -> None:
    """Put the rules' operators in place of the default program's gradients of those products."""
    program, rules = paddle.static.default_main_program(), _notes("rules")
    for block in program.blocks:
        for index, op in reversed(list(enumerate(block.ops))):
            rule = rules.get((*op.input("X"), *op.input("Y"))) if op.type == "matmul_v2_grad" else None
            if rule is not None:
                with overriding(program, current_block_idx=block.idx), ir.inserting_at(index + 1):
                    _write_gradients(op, rule, functools.partial(_variable, block))
                block._remove_op(index, sync=False)


def _variable(block: Any, names: Sequence[str]) -> Tensor | None:
    return block._var_recursive(names[0]) if names and names[0] != core.empty_var_name() else None


def _write_gradients(op: Any, rule: Rule, variable: Callable[[Sequence[str]], Tensor | None]) -> None:
    targets = [variable(op.output(slot) if slot in op.output_names else ()) for slot in ("X@GRAD", "Y@GRAD")]
    step = Backward(variable(op.input("Out@GRAD")), [t is not None for t in targets], lambda x: x, True)
    for target, value in zip(targets, rule(step), strict=True):
        if target is not None:
            ir.append_op("assign", {"X": value}, {"Out": target}, {})
