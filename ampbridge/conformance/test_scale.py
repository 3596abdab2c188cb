"""The loss scale, through real steps."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from pytest import approx

from ampbridge import AmpWarning, DynamicScale, Policy, ScaleRule, StaticScale, TrainingAborted, presets


def scaled(rule, **settings):
    return Policy("float16", loss_scale=rule, **settings)


def test_backs_off_and_grows(harness):
    run = harness.dictated(scaled(DynamicScale(1024, growth_interval=2)))
    reports = [run.step(1, overflow=bad) for bad in (True, False, True, True, False, False)]
    assert [r.scale for r in reports] == [512, 512, 256, 128, 128, 256]
    assert [r.skipped for r in reports] == [True, False, True, True, False, False]
    assert [r.applied for r in reports] == [not r.skipped for r in reports]
    assert run["w"] == approx(0.7)


def test_defaults_reach_the_floor_report_being_stuck_and_recover(harness):
    run = harness.dictated(Policy("float16"))
    assert run.step(0).scale == 2**16

    def overflow_for_long():
        scales = [run.step(1, overflow=True).scale for _ in range(200)]
        run.amp.check()
        return scales

    def recover():
        run.step(1)
        run.amp.check()

    with pytest.warns(AmpWarning, match="stuck") as caught:
        scales = overflow_for_long()
    assert len([w for w in caught if w.category is AmpWarning]) == 1
    assert min(scales) == scales[-1] == 2**-14
    with pytest.warns(AmpWarning, match="below 1"):
        recover()
    assert run["w"] == approx(0.9)


@pytest.mark.filterwarnings("ignore::ampbridge.AmpWarning")
def test_training_goes_on_below_scale_one(harness):
    run = harness.product(scaled(DynamicScale(2, min_scale=1 / 32)), 1)
    reports = [run.run([[2.0**-10]], [[2.0**17]]) for _ in range(5)]
    assert [r.scale for r in reports] == [1, 0.5, 0.25, 0.25, 0.25]
    assert [r.applied for r in reports] == [False, False, False, True, True]
    assert run["w"] == approx(1 - 2 * 12.8)


def test_a_bad_loss_is_a_forward_fault_and_leaves_the_scale(harness):
    run = harness.dictated(scaled(DynamicScale(1024, growth_interval=2)))
    assert not run.step(1).forward_fault
    for gradient in (math.nan, math.inf):
        report = run.step(gradient)
        assert (report.skipped, report.forward_fault, report.scale) == (True, True, 1024)
    assert run.step(1).scale == 2048
    assert not run.step(1, overflow=True).forward_fault
    assert run["w"] == approx(0.8)


def test_the_reported_loss_is_unscaled(harness):
    report = harness.product(scaled(StaticScale(65536)), 1).run([[1]], [[0.001]])
    assert report.applied
    assert report.loss == approx(0.001)
    assert report.grad_norm == approx(0.001, rel=1e-3)


def test_scaling_rescues_a_gradient_that_would_underflow(harness):
    run = harness.product(scaled(DynamicScale(1, 2.0**16, growth_interval=1)), 1)
    assert [run.run([[1]], [[2.0**-30]]).grad_norm for _ in range(2)] == [0, 2.0**-30]


def test_mindspore_sequence(harness):
    run = harness.dictated(scaled(presets.mindspore_manager(2**16, 2, 3)))
    scales = [run.step(1, overflow=step in (1, 2, 6, 10)).scale for step in range(1, 11)]
    assert scales == [32768, 16384, 16384, 16384, 32768, 16384, 16384, 16384, 32768, 16384]


def test_a_scale_from_outside_is_used_and_leaves_the_rule_alone(harness):
    run = harness.dictated(scaled(DynamicScale(1024, growth_interval=1), level="O2"), keyword="scale")
    reports = [run.step(2, then=scale) for scale in (8, 2.0**15, 2.0**14)]
    assert [(r.scale, r.applied) for r in reports] == [(8, True), (2**15, False), (2**14, True)]
    assert run["w"] == approx(0.6)
    assert run.amp.state_dict()["scale/scale"] == 1024


@dataclass(frozen=True)
class Staircase(ScaleRule):
    """Up by `rise` after a clean step; down to the count of overflows after another."""

    kind: ClassVar[str] = "staircase"
    rise: float = 10

    def initial_state(self):
        return {"scale": 100.0, "overflows": 0}

    def advance(self, ops, state, overflow):
        overflows = state["overflows"] + ops.cast(overflow, "int32")
        up = state["scale"] + ops.constant(self.rise, "float32")
        return {"scale": ops.where(overflow, ops.cast(overflows, "float32"), up), "overflows": overflows}


def test_a_users_own_rule(harness):
    run = harness.dictated(scaled(Staircase()))
    assert [run.step(1, overflow=bad).scale for bad in (False, True, False, True)] == [110, 1, 11, 2]
    assert run["w"] == approx(0.8)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (scaled(presets.deepspeed(4, delayed_shift=1)), "gave up"),
        (Policy("bfloat16", stuck_after=3, on_stuck="raise"), "stuck"),
    ],
    ids=["scaler", "stuck"],
)
def test_aborts_on_the_right_step_and_keeps_the_last_checkpoint(harness, policy, cause, tmp_path):
    run, path = harness.dictated(policy), tmp_path / "run.safetensors"

    def overflow():
        run.step(1, overflow=True)
        run.amp.check()

    overflow()
    overflow()
    run.amp.save(path)
    saved = path.read_bytes()
    with pytest.raises(TrainingAborted, match=cause):
        overflow()
    with pytest.raises(TrainingAborted, match=cause):
        run.amp.save(path)
    assert path.read_bytes() == saved
    run.amp.load(path)
    assert run.step(1).applied


def test_an_abort_is_raised_when_a_report_is_read(eager):
    run = eager.dictated(scaled(presets.deepspeed(1, delayed_shift=1)))
    step = eager.kit.function(lambda *batch: {"report": run.amp.step(run.loss_fn, *batch)})
    report = step(np.array(3e38, np.float32), np.ones(1, np.float32))["report"]
    with pytest.raises(TrainingAborted):
        float(report.loss)
