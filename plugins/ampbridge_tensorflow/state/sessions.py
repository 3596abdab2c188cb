"""Reading and writing a v1 graph's variables through the default session.

A session optimises the graph anew for each different set of fetches, which takes a good part of a second for
a small BERT. So a checkpoint's variables are fetched in one call, and stored in one.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from ampbridge import AmpError
from ampbridge.backend import Array


class _Batch:
    def __init__(self, variables: Callable[[], list[tf.Variable]]) -> None:
        self.variables = variables
        self.fetched: dict[int, Array] = {}
        self.to_store: dict[int, tuple[tf.Variable, Array]] = {}


class _Thread(threading.local):
    batch: _Batch | None = None


_thread = _Thread()


@contextlib.contextmanager
def batched(variables: Callable[[], list[tf.Variable]]) -> Iterator[None]:
    """Inside the block, the first `fetch` reads all these variables, and every `store` waits for the end."""
    if _thread.batch is not None:
        yield
        return
    batch = _thread.batch = _Batch(variables)
    try:
        yield
    finally:
        _thread.batch = None
    if batch.to_store:
        _store(list(batch.to_store.values()))


def fetch(variable: tf.Variable) -> Array:
    """Read a variable's value from the default session."""
    session, batch, key = _session_of(variable), _thread.batch, id(variable)
    if batch is None:
        value: Array = _run(session, variable)
        return value
    if key in batch.to_store:
        return batch.to_store[key][1]
    if key not in batch.fetched:
        batch.fetched = _run(session, {id(v): v for v in (variable, *batch.variables())})
    return batch.fetched[key]


def store(variable: tf.Variable, value: Array) -> None:
    """Write a variable's value in the default session."""
    _session_of(variable)
    if _thread.batch is None:
        _store([(variable, value)])
    else:
        _thread.batch.to_store[id(variable)] = variable, value


def _store(pairs: list[tuple[tf.Variable, Array]]) -> None:
    """Write by feeding the initialisers. That adds no operation to the graph, which may be finalised."""
    feeds = {variable.initializer.inputs[1]: value for variable, value in pairs}
    _session_of(pairs[0][0]).run([variable.initializer for variable, _ in pairs], feeds)


def _run(session: Any, fetches: Any) -> Any:
    try:
        return session.run(fetches)
    except tf.errors.FailedPreconditionError as error:
        raise AmpError(
            "Some of the run's variables have no values in this session. Make MixedPrecision first, and then "
            "run tf.compat.v1.global_variables_initializer()."
        ) from error


def _session_of(variable: tf.Variable) -> Any:
    session = tf.compat.v1.get_default_session()
    if session is None or session.graph is not variable.graph:
        raise AmpError(
            "The model lives in a v1 graph, so its values are in a session. Make that the default one: "
            "`with session.as_default():`."
        )
    return session
