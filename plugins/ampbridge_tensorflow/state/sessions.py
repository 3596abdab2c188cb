"""Reading and writing a v1 graph's variables through the default session.

A session optimises the graph anew for each different set of fetches, which takes a good part of a second for
a small BERT. So a checkpoint's variables are fetched in one call, and stored in a few.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from ampbridge import AmpError
from ampbridge.backend import Array
from ampbridge_tensorflow.private import until_undone

_MOST_WAITING = 2**24


class _Batch(threading.local):
    """What `batched` has collected on this thread. Outside `batched` it has no attributes."""

    variables: Callable[[], list[tf.Variable]]
    fetched: dict[int, Array]
    to_store: dict[int, tuple[tf.Variable, Array]]
    waiting: int
    """The bytes in `to_store`."""


_batch = _Batch()


@contextlib.contextmanager
def batched(variables: Callable[[], list[tf.Variable]]) -> Iterator[None]:
    """Inside the block, the first `fetch` reads all these variables, and a `store` may wait for the end."""
    if vars(_batch):
        yield
        return
    with until_undone(lambda: vars(_batch).clear()):
        _batch.variables, _batch.fetched, _batch.to_store, _batch.waiting = variables, {}, {}, 0
        yield
        _write(list(_batch.to_store))


def _write(keys: list[int]) -> None:
    """Feeding the initialisers adds no operation to the graph, which may be finalised."""
    pairs = [_batch.to_store.pop(key) for key in keys]
    for key in keys:
        _batch.fetched.pop(key, None)
    if pairs:
        feeds = {variable.initializer.inputs[1]: value for variable, value in pairs}
        _session_of(pairs[0][0]).run([variable.initializer for variable, _ in pairs], feeds)


def fetch(variable: tf.Variable) -> Array:
    """Read a variable's value from the default session."""
    session, key = _session_of(variable), id(variable)
    with batched(list):
        if key in _batch.to_store:
            return _batch.to_store[key][1]
        try:
            if key not in _batch.fetched:
                _batch.fetched = session.run({id(v): v for v in (variable, *_batch.variables())})
        except tf.errors.FailedPreconditionError as error:
            raise AmpError(
                "Some of the run's variables have no values in this session. Make MixedPrecision first, and "
                "then run tf.compat.v1.global_variables_initializer()."
            ) from error
        return _batch.fetched[key]


def store(variable: tf.Variable, value: Array) -> None:
    """Write a variable's value in the default session."""
    _session_of(variable)
    with batched(list):
        # A variable may keep the memory that it is fed.
        _batch.to_store[id(variable)] = variable, value.copy()
        if not _is_counter(value):
            _batch.waiting += value.nbytes
        if _batch.waiting > _MOST_WAITING:  # Counters stay, since reading one back would fetch everything.
            _write([key for key, (_, array) in _batch.to_store.items() if not _is_counter(array)])
            _batch.waiting = 0


def _is_counter(value: Array) -> bool:
    return not value.ndim or (value.ndim == 1 and value.dtype.kind == "i")


def _session_of(variable: tf.Variable) -> Any:
    session = tf.compat.v1.get_default_session()
    if session is None or session.graph is not variable.graph:
        raise AmpError(
            "The model lives in a v1 graph, so its values are in a session. Make that the default one: "
            "`with session.as_default():`."
        )
    return session
