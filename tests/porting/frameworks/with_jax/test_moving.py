"""Checkpoints and recordings between JAX and the other frameworks."""

import jax
import paddle
import pytest

import ampbridge
from ampbridge import (
    copy_weights,
    optim,
)
from ampbridge.comparison.compare import compare_files
from ampbridge.conformance.harness import assert_same_state
from ampbridge_jax import Functional
from porting.frameworks.with_jax.models import (
    BATCHES,
    LONG,
    InEquinox,
    InNnx,
    Run,
    equinox_loss,
    facts,
    in_torch,
    linen_loss,
    linen_variables,
    policy,
)

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")


class PureRun:
    def __init__(self, loss_fn, params, model_state=None):
        self.amp = Functional(optim.AdamW(0.01), policy())
        self.state = self.amp.init(params, model_state=model_state)
        self.step = jax.jit(lambda state, *batch: self.amp.step(state, loss_fn, *batch))

    def save(self, path):
        self.amp.save(self.state, path)

    def load(self, path):
        self.state = self.amp.load(self.state, path, mapping={})

    def train(self, batches):
        found = []
        for batch in batches:
            self.state, report = self.step(self.state, *batch)
            found.append(repr(facts(report)))
        return found


def in_paddle():
    pn = paddle.nn
    layers = [
        ("first", pn.Linear(4, 4, bias_attr=False)),
        ("stats", pn.BatchNorm1D(4)),
        ("drop", pn.Dropout(0.25)),
    ]
    return pn.Sequential(*layers, ("mix", pn.Linear(4, 4)), ("gelu", pn.GELU()), ("norm", pn.LayerNorm(4)))


LEGS = {
    "nnx": lambda: Run(InNnx()),
    "nnx eagerly": lambda: Run(InNnx(), "eager"),
    "linen": lambda: PureRun(linen_loss, *linen_variables()),
    "equinox": lambda: PureRun(equinox_loss, InEquinox()),
    "paddle": lambda: Run(in_paddle()),
}


@pytest.mark.parametrize(
    "legs",
    [
        ("nnx", "linen"),
        pytest.param(("equinox", "equinox"), marks=LONG),
        pytest.param(("paddle", "nnx eagerly"), marks=LONG),
        pytest.param(("linen", "paddle"), marks=LONG),
    ],
    ids=" to ".join,
)
def test_a_run_moves_from_torch_and_back_with_dropout_and_in_mid_window(legs, tmp_path):
    batches = [*BATCHES[:2], (BATCHES[2][0], BATCHES[2][1] * 1e6), *BATCHES[3:]]  # The next leg must skip.
    straight, first, last = (Run(in_torch(stats="equinox" not in legs)) for _ in range(3))
    expected, got, path = straight.train(batches), [], tmp_path / "state"
    for leg, run in enumerate([first, *(LEGS[name]() for name in legs), last]):
        if leg:
            run.load(path)
        got += run.train(batches[3 * leg : 3 * leg + 3])
        run.save(path)
    assert got == expected
    assert ["True" in step for step in got].index(True) == 3
    ends = (
        {k: v for k, v in run.amp.state_dict().items() if "num_batches" not in k} for run in (straight, last)
    )
    assert_same_state(*ends)


def recorded(model, path, mode):
    run = Run(model, mode)
    with ampbridge.record(run.amp, path, outputs=[1] * (mode == "eager")):
        run.train(BATCHES[:4])
    return str(path)


@pytest.mark.parametrize("mode", ["eager", pytest.param("jit", marks=LONG)])
def test_recordings_are_compared(mode, tmp_path):
    right, wrong = InNnx(), InNnx(approximate=True)
    for port in (right, wrong):
        copy_weights(in_torch(), port)
    original = recorded(in_torch(), tmp_path / "original", "eager")
    assert compare_files(original, recorded(right, tmp_path / "right", mode)).matches
    found = compare_files(original, recorded(wrong, tmp_path / "wrong", mode)).difference
    assert (found.step, found.stage) == (1, "forward")
    assert mode != "eager" or found.tensor == "norm"
