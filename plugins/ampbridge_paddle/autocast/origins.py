"""Where the tensors that were computed from weights came from, so that a write to a weight loses nothing.

The forward pass sees a weight rounded, and so does `0.999 * teacher + 0.001 * student`. Only a later write
tells the two apart. So operators on weights are noted down, and those that lead to a written value are run
again on the masters. Noting one down computes nothing, and adds nothing to a program.
"""

import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle

from ampbridge.backend import Array, Tensor, map_nested
from ampbridge_paddle.model import identity
from ampbridge_paddle.private import eager
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.state import to_numpy

_MAX_DEPTH = 200
"""A longer chain of operators is taken for a forward pass, whose activations must not be kept alive."""
_numbers = itertools.count()


class Call(NamedTuple):
    """An operator and its arguments. With `in_place`, it writes to the first."""

    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    in_place: bool = False


Runner = Callable[[Call], Any]


class Step(NamedTuple):
    """A call as it was made, and which of its floating results is meant."""

    call: Call
    result: int
    with_gradient: bool

    def run(self, runner: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        with eager.gradient_mode(self.with_gradient):
            results = runner(self.call._replace(args=args, kwargs=kwargs))
        return p.floating_tensors(results)[self.result]


@dataclass(frozen=True, eq=False)
class View:
    """A view of a parameter. Each step lacks its first argument, which is the result of the one before."""

    parameter: Tensor
    steps: tuple[Step, ...] = ()
    stamp: object = None
    """What the parameter read as when the view was taken, or None if the view is on its own memory."""

    def taken_of(self, tensor: Tensor, runner: Runner) -> Tensor:
        for step in self.steps:
            tensor = step.run(runner, (tensor, *step.call.args), step.call.kwargs)
        return tensor


@dataclass(eq=False)
class _Source:
    """An operand that is taken as it is. Before anything writes to it, it is replaced by a copy."""

    tensor: Tensor


@dataclass(eq=False)
class _Node:
    """A step whose floating arguments are sources and other nodes."""

    step: Step
    inputs: list["_Node"]
    depth: int
    number: int = field(default_factory=_numbers.__next__)
    version: int | None = None


def _key(tensor: Tensor) -> object:
    return ("value", tensor.id) if type(tensor) is paddle.pir.Value else id(tensor)


def _watch(value: Any, table: dict[object, Any], key: object) -> "weakref.ref[Any]":
    """Return a weak reference that takes `key` out of `table`. A callback in Python could swallow a Ctrl-C."""
    return weakref.ref(value, functools.partial(table.pop, key))


def _size(tensor: Tensor) -> float:
    shape = tensor.shape
    return math.inf if -1 in shape else math.prod(shape)


class Origins:
    """The notes of one autocast block. Each lives as long as the tensor that it describes."""

    def __init__(self, is_parameter: Callable[[Tensor], bool]) -> None:
        self._is_parameter = is_parameter
        self.noted: dict[object, tuple[View | _Node, object]] = {}
        self._arrays: dict[object, tuple[Tensor, object]] = {}
        """For the id of an array, the computed tensor that it was read from."""
        self._sources: dict[object, weakref.ref[_Source]] = {}
        self._writes: Counter[object] = Counter()
        self._epoch = 0

    def _note_of(self, tensor: Tensor) -> View | _Node | None:
        return self.noted.get(_key(tensor), (None,))[0]

    def _set(self, tensor: Tensor, note: View | _Node | None) -> None:
        key = _key(tensor)
        if note is None:
            self.noted.pop(key, None)
        else:
            is_value = type(tensor) is paddle.pir.Value
            self.noted[key] = note, None if is_value else _watch(tensor, self.noted, key)

    def view_of(self, tensor: Tensor) -> View | None:
        note = self._note_of(tensor) if self.noted else None
        return note if isinstance(note, View) else None

    def is_computed(self, tensor: Tensor) -> bool:
        """Return whether `unrounded` has anything to run again for this tensor."""
        return self._note_of(tensor) is not None

    def version(self, parameter: Tensor) -> object:
        """Return a value that changes whenever the parameter may have."""
        seen = eager.content_version(parameter) if p.is_eager(parameter) else None
        return self._epoch, self._writes[identity(parameter)], seen

    def forget(self) -> None:
        """Any parameter may have changed, so nothing can be computed again."""
        self._epoch += 1
        for key, (note, _) in list(self.noted.items()):
            if isinstance(note, _Node):
                self.noted.pop(key, None)

    def clear(self) -> None:
        """End the block, so that a result which outlives it keeps nothing else alive."""
        self.noted.clear()
        self._arrays.clear()

    def same(self, tensor: Tensor, value: Tensor | None) -> None:
        """Note that `tensor` now holds `value`, or with None something unknown."""
        self._set(tensor, None if value is None else self._note_of(value))

    def tensor_behind(self, array: Array) -> Tensor | None:
        """Return the computed tensor that an array was read from, unless either has changed since."""
        tensor = self._arrays.get(id(array), (None,))[0]
        return (
            tensor if tensor is not None and np.array_equal(array, to_numpy(tensor), equal_nan=True) else None
        )

    # Noting down

    def note_copy(self, copy: Tensor | Array, tensor: Tensor) -> None:
        """Note a copy that no operator made. That of a view is no view, so it gets no note."""
        if not isinstance(self._note_of(tensor), _Node):
            return
        if isinstance(copy, np.ndarray):
            self._arrays[id(copy)] = tensor, _watch(copy, self._arrays, id(copy))
        else:
            self.same(copy, tensor)

    def note_views(self, call: Call, result: Any, stamp: Callable[[Tensor], object]) -> bool:
        """Note the results of a view operator, and return False if it was not applied to a parameter."""
        source = call.args[0]
        base = View(source) if self._is_parameter(source) else self.view_of(source)
        if base is None:
            return False
        rest, with_gradient = call._replace(args=call.args[1:]), paddle.is_grad_enabled()
        for index, view in enumerate(p.floating_tensors(result)):
            if view is not base.parameter:
                steps = (*base.steps, Step(rest, index, with_gradient))
                self._set(view, View(base.parameter, steps, stamp(base.parameter)))
        return True

    def linked(self, call: Call) -> Call | None:
        """Return a call with its operands replaced by their origins, or None if it computes no weight.

        One that meets a tensor larger than its weights is part of a forward pass.
        """
        operands = p.floating_tensors((call.args, call.kwargs))
        sizes = [_size(t) for t in operands if self.is_computed(t) or self._is_parameter(t)]
        if not sizes or max(sizes) < max(map(_size, operands)):
            return None
        args, kwargs = p.map_floating(self._origin, (call.args, call.kwargs))
        return call._replace(args=args, kwargs=kwargs)

    def note(self, linked: Call | None, result: Any) -> None:
        """Note the results of a call that `linked` returned."""
        for index, tensor in enumerate(p.floating_tensors(result)):
            if self._is_parameter(tensor):
                continue
            node = None if linked is None else _node(Step(linked, index, paddle.is_grad_enabled()))
            if node is not None and p.is_eager(tensor):
                node.version = tensor.inplace_version
            self._set(tensor, node if node is not None and node.depth <= _MAX_DEPTH else None)

    def _origin(self, tensor: Tensor) -> _Node | _Source:
        note = self._note_of(tensor)
        if isinstance(note, _Node):
            if note.version is None or note.version == tensor.inplace_version:
                return note
            # It was written to through a view. The elements that this changed are taken as they are.
            edit = Call("edited", _edited, (note, self._source(tensor)), {})
            return _node(Step(edit, 0, paddle.is_grad_enabled()))
        origin: _Node | _Source = self._source(tensor if note is None else note.parameter)
        for step in () if note is None else note.steps:
            origin = _node(step._replace(call=step.call._replace(args=(origin, *step.call.args))))
        return origin

    def _source_key(self, tensor: Tensor) -> object:
        return identity(tensor) if self._is_parameter(tensor) else _key(tensor)

    def _source(self, tensor: Tensor) -> _Source:
        key = self._source_key(tensor)
        source = self._sources[key]() if key in self._sources else None
        if source is None:
            source = _Source(tensor)
            self._sources[key] = _watch(source, self._sources, key)
        return source

    def before_write(self, target: Tensor) -> None:
        """Keep the target's present value for the notes that need it."""
        key = self._source_key(target)
        if self._is_parameter(target):
            self._writes[key] += 1
        if key in self._sources and (source := self._sources.pop(key)()) is not None:
            source.tensor = p.detach(target)

    # Running again

    def unrounded(self, tensor: Tensor, runner: Runner) -> Tensor:
        """Return a tensor as the masters give it. `runner` runs an operator without rounding."""
        last = self._origin(tensor) if self.is_computed(tensor) else None
        if not isinstance(last, _Node):
            return tensor
        needed, waiting = {last}, [last]
        while waiting:
            found = set(waiting.pop().inputs) - needed
            needed |= found
            waiting += found
        values: dict[_Node, Tensor] = {}

        def value_of(x: Any) -> Any:
            return values[x] if isinstance(x, _Node) else x.tensor if isinstance(x, _Source) else x

        for node in sorted(needed, key=lambda node: node.number):
            call = node.step.call
            values[node] = node.step.run(runner, *map_nested(value_of, (call.args, call.kwargs)))
        return values[last]


def _node(step: Step) -> _Node:
    leaves: list[Any] = []
    map_nested(leaves.append, (step.call.args, step.call.kwargs))
    inputs = [leaf for leaf in leaves if isinstance(leaf, _Node)]
    return _Node(step, inputs, 1 + max((node.depth for node in inputs), default=0))


def _edited(unrounded: Tensor, now: Tensor) -> Tensor:
    """Return `now`, with `unrounded` wherever `now` still is its rounding to either half dtype."""
    single = p.cast(unrounded, "float32")
    for dtype in ("float16", "bfloat16"):
        now = p.where(p.not_equal(p.cast(p.to_half(single, dtype), p.dtype_of(now)), now), now, unrounded)
    return now
