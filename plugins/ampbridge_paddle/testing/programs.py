"""Building and running programs as a user does, for the workloads and the conformance kit."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import paddle

from ampbridge.backend import Array
from ampbridge_paddle.private import eager, operators
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.state import to_numpy

PROGRAM_MODES = ("static", "pir")


@contextlib.contextmanager
def entered(mode: str) -> Iterator[None]:
    """Enter a mode. `static` and `pir` get empty default programs and an empty scope."""
    if mode not in PROGRAM_MODES:
        yield
        return
    static = paddle.static
    with (
        operators.program_mode(legacy=mode == "static"),
        static.scope_guard(static.Scope()),
        static.program_guard(static.Program(), static.Program()),
    ):
        yield


def function(build: Callable[..., Mapping[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Wrap `build` as a function of arrays. Outside dygraph, the first call builds the program for all calls."""
    if paddle.in_dynamic_mode():
        return lambda *arrays: {
            name: to_numpy(value) if p.is_tensor(value) else value
            for name, value in build(*(eager.from_array(np.asarray(a)) for a in arrays)).items()
        }
    program, executor = paddle.static.Program(), paddle.static.Executor()
    built: list[Mapping[str, Any]] = []

    def run(*arrays: Array) -> dict[str, Any]:
        feed = {f"input_{index}": np.asarray(array) for index, array in enumerate(arrays)}
        if not built:
            with paddle.static.program_guard(program, paddle.static.Program()):
                inputs = [paddle.static.data(name, a.shape, str(a.dtype)) for name, a in feed.items()]
                built.append(p.map_tensors(lambda t: p.detach(p.local(t)), dict(build(*inputs))))
        fetches = {name: value for name, value in built[0].items() if p.is_tensor(value)}
        values = executor.run(program, feed=feed, fetch_list=list(fetches.values()))
        return {**built[0], **dict(zip(fetches, values, strict=True))}

    return run
