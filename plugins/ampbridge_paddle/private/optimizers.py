"""The settings, accumulators and update operators of Paddle's optimizers."""

import collections
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import paddle
from paddle.base.layer_helper import LayerHelper
from paddle.nn.initializer import Constant

from ampbridge.backend import Tensor
from ampbridge_paddle.private.operators import in_legacy_ir
from ampbridge_paddle.private.primitives import local
from ampbridge_paddle.scopes import overriding

UPDATE = paddle.optimizer.Optimizer, "_apply_optimize"
"""The method that both `step` and `minimize` hand their parameters and gradients to."""


def parameters_to_update(
    loss: Any, startup_program: Any, params_grads: Any, *_: Any, **__: Any
) -> list[Tensor]:
    """Return the parameters among the arguments of `UPDATE`."""
    return [pair[0] for pair in (params_grads if isinstance(params_grads, list) else params_grads["params"])]


def optimizer_groups(optimizer: Any) -> list[tuple[list[Tensor], dict[str, Any] | None]] | None:
    """Return each group's parameters and settings, or None if the optimizer takes a whole program's."""
    groups = optimizer._param_groups
    if not groups:
        return None
    if not isinstance(groups[0], dict):
        return [(list(groups), None)]
    return [(list(group["params"]), {k: v for k, v in group.items() if k != "params"}) for group in groups]


def raw_settings(parameter: Tensor) -> tuple[Any, type, Any, bool]:
    """Return a parameter's learning rate factor, its regularizer's class and coefficient, and `need_clip`.

    An unpickled parameter has lost them all.
    """
    regularizer, own = getattr(parameter, "regularizer", None), getattr(parameter, "optimize_attr", None)
    lr_scale, need_clip = (own or {}).get("learning_rate", 1.0), getattr(parameter, "need_clip", True)
    return lr_scale, type(regularizer), getattr(regularizer, "_coeff", 0.0), need_clip


def all_settings(parameters: Iterable[Tensor]) -> list[object]:
    """Return something that changes with the `raw_settings` of any of these eager parameters."""
    return [
        (
            (own.get("optimize_attr") or {}).get("learning_rate"),
            own.get("need_clip"),
            None if own.get("regularizer") is None else raw_settings(parameter),
        )
        for parameter in parameters
        for own in [parameter.__dict__]
    ]


def replace_parameters(optimizer: Any, heirs: Mapping[int, Tensor | None]) -> None:
    """Put each of `heirs` in the place of the parameter with that id, or with None take the parameter out."""
    groups = optimizer._param_groups
    is_grouped = bool(groups) and isinstance(groups[0], dict)
    for held in [group["params"] for group in groups] if is_grouped else [groups]:
        for old in held if is_grouped else ():
            if (heir := heirs.get(id(old))) is not None:  # A group keeps its settings on its parameters.
                heir.optimize_attr, heir.regularizer = dict(old.optimize_attr), old.regularizer
        held[:] = [heir for old in held if (heir := heirs.get(id(old), old)) is not None]


def forget_state(optimizer: Any, name: str) -> None:
    """Drop the accumulators of the parameter with this generated name."""
    for held in optimizer._accumulators.values():
        held.pop(name, None)
    optimizer._already_create_accumulator.discard(name)


def first_accumulators(
    optimizer: Any, shape: Sequence[int], settings: Mapping[str, Any] | None
) -> dict[str, Tensor]:
    """Return the eager accumulators that a new parameter would start with, and leave the optimizer as it is."""
    fresh: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    empty: dict[str, Any] = {
        "_already_create_accumulator": set(),
        "_accumulators_holder": {},
        "_opti_name_list": [],
    }
    with (
        contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard(),
        overriding(optimizer, _accumulators=fresh, helper=None, **empty),
    ):
        parameter = paddle.create_parameter(list(shape), "float32", default_initializer=Constant(0))
        create_accumulators(optimizer, [parameter], settings)
    return {kind: held[parameter.name] for kind, held in fresh.items()}


def following_changes(optimizer: Any, first_names: Mapping[str, str]) -> AbstractContextManager[None]:
    """Make `step` serve other parameters than it first did, for the length of the block.

    A multi-tensor update keeps the list of its first step. `apply_decay_param_fun` knows a parameter by its
    generated name, so one that replaced another goes by that one's, which `first_names` gives.
    """
    values: dict[str, Any] = {"_use_multi_tensor": False}
    if (decays := getattr(optimizer, "_apply_decay_param_fun", None)) is not None:
        values["_apply_decay_param_fun"] = lambda name: decays(first_names.get(name, name))
    return overriding(optimizer, **values)


def own_update_method(optimizer: Any, in_program: bool) -> str | None:
    """Return the name of a method which the user has replaced, and which `append_update` would not call."""
    for name in ("step", UPDATE[1], *(("minimize", "apply_gradients") if in_program else ())):
        owner = next(cls for cls in type(optimizer).__mro__ if name in vars(cls))
        if name in vars(optimizer) or not owner.__module__.startswith("paddle."):
            return name
    return None


def optimizer_clips(optimizer: Any) -> bool:
    groups = optimizer_groups(optimizer) or []
    return optimizer._grad_clip is not None or any(s and s.get("grad_clip") is not None for _, s in groups)


def learning_rate_of(optimizer: Any) -> Any:
    """Return the optimizer's `learning_rate`, which is a float or an LRScheduler."""
    return optimizer._learning_rate


def set_learning_rate(optimizer: Any, lr: float) -> None:
    """Set the learning rate in any mode. Paddle offers `set_lr` in dygraph only."""
    if paddle.in_dynamic_mode():
        optimizer.set_lr(lr)
    else:
        optimizer._learning_rate = lr


def _grouped(value: Any, settings: Mapping[str, Any] | None) -> Any:
    return value if settings is None else {"params": value, **settings}


def create_accumulators(optimizer: Any, parameters: list[Tensor], settings: Mapping[str, Any] | None) -> None:
    optimizer.helper = LayerHelper(type(optimizer).__name__)
    block = paddle.static.default_main_program().global_block()
    optimizer._create_accumulators(block, _grouped(parameters, settings))


def accumulators(optimizer: Any) -> dict[str, dict[str, Tensor]]:
    """Return the optimizer's state, by kind and then by the parameter's generated name."""
    return dict(optimizer._accumulators)


def using_learning_rate(optimizer: Any, lr: Tensor) -> AbstractContextManager[None]:
    """Make the optimizer read its learning rate from this tensor for the length of the block."""
    return overriding(
        optimizer, _global_learning_rate=lambda program=None: lr, _create_global_learning_rate=lambda: None
    )


def for_update(parameter: Tensor) -> Tensor:
    """Return a parameter's value in a program, with the learning rate and regularizer that to_static drops."""
    value = local(parameter)
    # An unpickled parameter has lost both.
    value.optimize_attr = getattr(parameter, "optimize_attr", {"learning_rate": 1.0})
    value.regularizer = getattr(parameter, "regularizer", None)
    return value


def append_update(
    optimizer: Any,
    pairs: Sequence[tuple[Tensor, Tensor]],
    settings: Mapping[str, Any] | None,
    state: Mapping[str, Mapping[str, Tensor]],
) -> None:
    """Append one group's update to the default program, with `state` as its accumulators."""
    program = paddle.static.default_main_program()
    block = program.global_block()
    # A parameter's own learning rate asks for a guard that only the legacy IR has.
    guards = {} if in_legacy_ir() else {"_lr_schedule_guard": lambda **_: contextlib.nullcontext()}
    helper = LayerHelper(type(optimizer).__name__)
    with overriding(optimizer, _accumulators=state, helper=helper), overriding(program, **guards):
        pairs = optimizer.append_regularization_ops(pairs, optimizer.regularization)
        for pair in pairs:
            optimizer._append_optimize_op(block, _grouped(pair, settings))
        optimizer._finish_update(block, _grouped(pairs, settings))
