"""What the tests of this folder share."""

import functools
import inspect

import numpy as np
import paddle
import pytest

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.backend import round_array
from ampbridge_paddle.testing import programs

MODES = ("dygraph", "static", "pir", "to_static")
GRAPH_MODES = MODES[1:]


def long_unless(is_short, *values):
    """A case for `parametrize`, which only the full run has unless `is_short`."""
    return pytest.param(*values, marks=() if is_short else pytest.mark.long)


def needs(*names):
    """A mark that skips a test of something which older releases lack, given by its path in `paddle`."""

    def exists(name):
        return (
            functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), paddle)
            is not None
        )

    return pytest.mark.skipif(not all(map(exists, names)), reason=f"This Paddle has no {' or '.join(names)}.")


TAKES_OUT = pytest.mark.skipif(
    "out" not in inspect.signature(paddle.add).parameters, reason="This Paddle's functions take no out=."
)


def cases(names, marks):
    """Cases for `parametrize`, some of which have a mark."""
    return [pytest.param(name, marks=marks.get(name, ())) for name in names]


def in_modes(cases):
    """Each case in each mode. A program is slow to build, so the short run has dygraph and one graph mode."""
    return [
        long_unless(mode in ("dygraph", GRAPH_MODES[turn % 3]), mode, case)
        for turn, case in enumerate(cases)
        for mode in MODES
    ]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def parameter_list(*values):
    def holding(value):
        parameter = paddle.create_parameter(list(value.shape), "float32", is_bias=True)
        parameter.set_value(np.asarray(value))
        return parameter

    return paddle.nn.ParameterList(map(holding, values))


def half(array):
    return round_array(np.asarray(array, np.float32), "float16")


def fits_half(array):
    return np.array_equal(half(array), array)


def allocated():
    """How many bytes Paddle's tensors hold on the CPU."""
    return paddle.base.core.host_memory_stat_current_value("Allocated", 0)


def parameter_values(model):
    return {name: parameter.numpy() for name, parameter in model.named_parameters()}


class Run:
    """A model with seeded weights and its step, in the mode that `programs.entered` has opened."""

    def __init__(self, mode, model, loss_fn, policy=None, optimizer=None, **settings):
        self.model = model
        self.amp = MixedPrecision(
            model, optimizer or optim.SGD(0.1), policy or Policy("bfloat16"), **settings
        )
        if mode in programs.PROGRAM_MODES:
            paddle.static.Executor().run(paddle.static.default_startup_program())
        state = self.amp.state_dict()
        for seed, (name, value) in enumerate(self.amp.master_weights().items()):
            state[f"weight/{name}"] = np.asarray(0.3 * normal(*value.shape, seed=seed))
        self.amp.load_state_dict(state)
        self.start = self.amp.master_weights()
        step = self.amp.compile(loss_fn, mode)

        def build(*batch):
            report = step(*batch)
            return {"loss": report.loss, "skipped": report.skipped, "lr": report.lr, **(report.extras or {})}

        self.step = programs.function(build)

    def moved(self):
        """How far every weight has moved, as one vector."""
        return np.concatenate([(v - self.start[n]).ravel() for n, v in self.amp.master_weights().items()])
