"""Intercepting an operation before it runs.

TensorFlow has no public way to do so: its dispatch API needs a tensor type of one's own, and op callbacks
are called afterwards. Every generated operation passes through one of two private functions, one for eager
execution and one for graphs. This module adapts both to a single `Handler`.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
from tensorflow.python.eager import core
from tensorflow.python.framework import op_def_registry

from ampbridge_tensorflow.private import Function


class Signature(NamedTuple):
    """What an operation's definition says about its inputs."""

    name: str
    inputs: tuple[str, ...]
    """The names of its inputs in the graph's definition."""
    parameters: tuple[str, ...]
    """The same inputs as `tf.raw_ops` names them."""
    generic: tuple[bool, ...]
    """For each input, whether a type attribute sets its type."""
    floating: tuple[bool, ...]
    """For each input, whether it can be float32."""
    lacks_float64: tuple[bool, ...]
    """For each input, whether it can be float32 but not float64."""
    is_stateful: bool
    """Whether running it again could give another result, or have an effect."""


Handler: TypeAlias = Callable[[Signature, list[Any], dict[str, Any], Function], Any]
"""Maps (signature, inputs, attributes, run) to the result. `run(inputs, attributes)` runs the operation."""


@functools.cache
def signature_of(name: str) -> Signature | None:
    """Return None for an operation that has no results, or is not in TensorFlow's own library."""
    definition = op_def_registry.get(name)
    if definition is None or not definition.output_arg or not hasattr(tf.raw_ops, name):
        return None
    allowed = {attribute.name: attribute.allowed_values.list.type for attribute in definition.attr}
    kinds = [allowed[a.type_attr] if a.type_attr else [a.type] for a in definition.input_arg]
    return Signature(
        name,
        tuple(a.name for a in definition.input_arg),
        tuple(inspect.signature(getattr(tf.raw_ops, name)).parameters)[: len(kinds)],
        tuple(bool(a.type_attr) for a in definition.input_arg),
        tuple(not k or tf.float32.as_datatype_enum in k for k in kinds),
        tuple(tf.float32.as_datatype_enum in k and tf.float64.as_datatype_enum not in k for k in kinds),
        definition.is_stateful,
    )


@functools.cache
def accepts(name: str, dtype: tf.DType) -> bool:
    """Whether an operation's definition allows this type wherever it allows float32."""
    kinds = (attribute.allowed_values.list.type for attribute in op_def_registry.get(name).attr)
    return all(dtype.as_datatype_enum in kind for kind in kinds if tf.float32.as_datatype_enum in kind)


def run_raw(
    signature: Signature, inputs: list[Any], attributes: dict[str, Any], name: str | None = None
) -> Any:
    """Run an operation through `tf.raw_ops`, which works both eagerly and in a graph."""
    keywords = {"axis" if key == "squeeze_dims" else key: value for key, value in attributes.items()}
    keywords.update(zip(signature.parameters, inputs, strict=True))
    return getattr(tf.raw_ops, signature.name)(**keywords, name=name)


def run_named(operation: str, inputs: list[Any], attributes: dict[str, Any]) -> Any:
    """Run one of TensorFlow's own operations, given the name that it has in a graph."""
    signature = signature_of(operation)
    assert signature is not None
    return run_raw(signature, inputs, attributes)


def handle_eagerly(
    handler: Handler, original: Function, context: Any, kind: str, name: Any, *rest: Any
) -> Any:
    """Serve a call of RUN_EAGER_OPERATION. `rest` holds the inputs, then each attribute's name and value."""
    signature = signature_of(kind)
    if signature is None:
        return original(context, kind, name, *rest)

    def run(inputs: list[Any], attributes: dict[str, Any]) -> Any:
        try:
            return original(context, kind, name, *inputs, *(x for pair in attributes.items() for x in pair))
        except core._FallbackException:  # The caller's own fallback would use the inputs without our casts.
            pass
        return run_raw(signature, inputs, attributes, name)

    count = len(signature.inputs)
    attributes = dict(zip(rest[count::2], rest[count + 1 :: 2], strict=True))
    return handler(signature, list(rest[:count]), attributes, run)


class _Recorded:
    """Stands for a graph operation that is on the tapes already, so that its caller does not record it."""

    inputs = object()

    def get_attr(self, name: str) -> None:
        return None

    _get_attr_type = _get_attr_bool = _get_attr_int = get_attr


def handle_in_graph(
    handler: Handler, original: Function, op_type_name: str, /, name: Any = None, **keywords: Any
) -> Any:
    """Serve a call of ADD_GRAPH_OPERATION."""
    signature = signature_of(op_type_name)
    if signature is None:
        return original(op_type_name, name, **keywords)
    inputs = [keywords.pop(key) for key in signature.inputs]
    names = iter([name])  # A handler may run the operation twice, and a full name can be used only once.

    def run(inputs: list[Any], attributes: dict[str, Any]) -> Any:
        return run_raw(signature, inputs, attributes, next(names, None))

    return None, None, _Recorded(), tf.nest.flatten(handler(signature, inputs, keywords, run))


def record_once(original: Function) -> Function:
    """Return the replacement for RECORD_OPERATION that `handle_in_graph` needs."""

    def record_gradient(op_name: str, inputs: Any, attrs: Any, outputs: Any) -> None:
        if inputs is not _Recorded.inputs:
            original(op_name, inputs, attrs, outputs)

    return record_gradient
