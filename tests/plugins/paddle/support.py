"""What the tests of this folder share."""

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


def in_modes(cases):
    """Each case in each mode. A program is slow to build, so the short run has dygraph and one graph mode."""
    return [
        long_unless(mode in ("dygraph", GRAPH_MODES[turn % 3]), mode, case)
        for turn, case in enumerate(cases)
        for mode in MODES
    ]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def half(array):
    return round_array(np.asarray(array, np.float32), "float16")


def fits_half(array):
    return np.array_equal(half(array), array)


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
