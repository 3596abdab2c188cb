"""Counting the bytes of a forward and a backward pass, in the graph that a GPU would get or eagerly."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import tensorflow as tf

from ampbridge.backend import word_set
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.private import compilers

_VIEWS = word_set("EnsureShape ExpandDims Identity IdentityN Reshape Squeeze StopGradient")
_SOURCES = word_set("Const Placeholder ReadVariableOp")
_INSPECTIONS = word_set("OnesLike Rank Shape ShapeN Size ZerosLike")


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Inside the block, ampbridge and Keras build the graph for a GPU with tensor cores. It may not run here."""
    with (
        mock.patch.object(devices, "has_gpu", return_value=True),
        mock.patch.object(devices, "has_half_kernels", lambda dtype: dtype != "float32"),
        mock.patch.object(*compilers.KERAS_SEES_GPU, return_value=True),
    ):
        yield


class Footprint(NamedTuple):
    """What the two passes cost if each operation is a kernel of its own."""

    saved: int
    """The bytes that the forward pass computes and the backward pass reads."""
    moved: int
    """The bytes that all operations read and write."""
    operations: list[Any]
    """The operations that the gradients depend on. TensorFlow runs no others."""


def _storage(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type in _VIEWS:
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor


def _bytes(tensor: tf.Tensor) -> int:
    if not (tensor.dtype.is_floating or tensor.dtype.is_bool):
        return 0
    return int((tensor.shape.num_elements() or 0) * tensor.dtype.size)


def traced(forward: Callable[[], tuple[Any, ...]], backward: Callable[..., Any]) -> Footprint:
    """Trace `backward(*forward())`, which gives the gradients, and count. All shapes must be known."""
    earlier: set[Any] = set()

    def both() -> Any:
        results = forward()
        earlier.update(tf.compat.v1.get_default_graph().get_operations())
        return [tf.convert_to_tensor(gradient) for gradient in backward(*results)]

    graph = tf.function(both, autograph=False).get_concrete_function().graph
    needed, waiting = set(), [output.op for output in graph.outputs]
    while waiting:
        if (operation := waiting.pop()) not in needed:
            needed.add(operation)
            waiting += [x.op for x in operation.inputs]
    saved, moved = {}, 0
    for operation in (o for o in needed if o.type not in _VIEWS | _SOURCES):
        read = [] if operation.type in _INSPECTIONS else list(operation.inputs)
        moved += sum(map(_bytes, [*read, *operation.outputs]))
        for x in () if operation in earlier else read:
            if (stored := _storage(x)).op in earlier and stored.op.type not in _SOURCES:
                saved[stored.name] = max(_bytes(stored), _bytes(x))
    return Footprint(sum(saved.values()), moved, [o for o in graph.get_operations() if o in needed])


def _eager_buffers() -> dict[int, int]:
    gc.collect()
    kind = type(tf.constant(0))
    tensors = (x for x in gc.get_objects() if type(x) is kind and x.shape.rank and _bytes(x))
    return {compilers.address_of(x): _bytes(x) for x in tensors}


def held_eagerly(forward: Callable[[], object], variables: list[Any]) -> int:
    """Return the bytes of the new tensors on a CPU that the result of `forward`, such as a tape, keeps alive."""
    values = [tf.convert_to_tensor(variable) for variable in variables]  # Reading a variable copies nothing.
    before = _eager_buffers()
    kept = forward()
    held = sum(size for address, size in _eager_buffers().items() if address not in before)
    del values, kept
    return held
