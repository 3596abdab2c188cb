"""A skipped step changes nothing."""

import math

import numpy as np
import pytest
from pytest import approx

from ampbridge import Policy, StaticScale, optim
from ampbridge.conformance.harness import Session, assert_same_state, batches

COUNTERS = ("counter/skips_in_a_row", "counter/bad_losses_in_a_row")


@pytest.mark.parametrize("native", [None, "adamw", "momentum"])
def test_one_overflow_among_ten_tensors(harness, native):
    policy = Policy("float16", level="O2", loss_scale=StaticScale(1024), ema_decay=0.5)
    optimizer = harness.native(native) if native else optim.AdamW(0.1)
    run = harness.dictated(policy, optimizer, {f"w{i}": [1, 2] for i in range(10)})
    good, bad = [[1, -1]] * 10, [[1, 100] if i == 7 else [1, 1] for i in range(10)]
    assert run.step(*good).applied
    before = run.amp.state_dict()
    report = run.step(*bad)
    assert (report.skipped, report.applied, report.overflowed) == (True, False, ("w7",))
    assert_same_state(before, run.amp.state_dict(), ignoring=COUNTERS)
    assert run.step(*good).overflowed == ()
    first, second = {"momentum": (0.9, 0.71)}.get(native, (0.899, 0.798101))
    assert before["weight/w7"][0] == approx(first, rel=1e-5)
    assert run["w7"][0] == approx(second, rel=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_policies_without_scaling_skip_too(harness, dtype):
    run = harness.dictated(Policy(dtype))
    report = run.step(1, overflow=True)
    assert (report.skipped, report.scale, report.overflowed, run["w"]) == (True, 1, ("trap",), 1)


def test_the_frameworks_schedule_waits_for_an_applied_update(harness):
    run = harness.dictated(Policy("float16", accumulate=2), lambda model: harness.kit.halving(model, 1.0))
    weights = []
    for bad in (True, False, False, True, False):
        run.step(1, overflow=bad)
        run.step(1)
        weights.append(run["w"])
    assert weights == [1, 0, -0.5, -0.5, -0.75]


@pytest.mark.parametrize("native", [False, True], ids=["neutral", "native"])
def test_a_neutral_schedule_waits_for_an_applied_update(harness, native):
    schedule = optim.WarmupPolynomial(2, 6)
    pair = harness.native("sgd", 1.0, schedule) if native else lambda model: (optim.SGD(1.0), schedule)
    run = harness.dictated(Policy("float16"), pair)
    rates = [run.step(1, overflow=step in (0, 3)).lr for step in range(10)]
    assert rates == [0, 0, 0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]
    assert run["w"] == -2


@pytest.mark.parametrize(("arithmetic", "accumulate"), [("native", 1), ("exact", 2)])
def test_running_statistics_return_after_an_infinite_activation(harness, arithmetic, accumulate):
    run = harness.network(Policy("float16", loss_scale=1, arithmetic=arithmetic, accumulate=accumulate))
    (x, slope), (other, _) = batches(2)
    for _ in range(accumulate):
        run.run(x, slope)
    before = harness.kit.statistics(run.model)
    assert before[0].any()
    for _ in range(accumulate - 1):
        run.run(other, slope)
    assert run.run(x * 1e6, slope).skipped
    np.testing.assert_array_equal(harness.kit.statistics(run.model), before)
    assert [run.run(other, slope) for _ in range(accumulate)][-1].applied
    assert not np.array_equal(harness.kit.statistics(run.model), before)


@pytest.mark.parametrize(("native", "accumulate"), [(False, 1), (False, 2), (True, 1), (True, 2)])
def test_unused_and_frozen_weights_are_left_alone(harness, native, accumulate):
    run = harness.dictated(
        Policy("bfloat16", level="O2", accumulate=accumulate),
        harness.native("adamw") if native else optim.AdamW(0.1),
        {"w": 1, "unused": 1.001, "frozen": 1.001},
        used=["w", "frozen"],
        frozen=["frozen"],
    )
    assert [run.step(1, 1) for _ in range(accumulate)][-1].applied
    assert run["w"] == approx(0.899, rel=1e-5)
    assert run["unused"] == run["frozen"] == float(np.float32(1.001))


def test_a_loss_that_reaches_no_weight(harness):
    run = harness.dictated(Policy("float16"), optim.AdamW(0.1))
    idle = Session(harness.kit, run.model, run.amp, lambda x: harness.kit.total(x, x))
    report = idle.run([3.0])
    assert (report.loss, report.applied, report.skipped, report.scale, run["w"]) == (
        9,
        False,
        False,
        2**16,
        1,
    )


def test_a_report_says_why(eager):
    run = eager.dictated(Policy("float16"))
    reason = eager.kit.function(lambda *batch: {"why": run.amp.step(run.loss_fn, *batch).reason})
    cases = ((0, 1), (3e38, 1), (0, math.nan))
    clean, overflow, fault = (reason(np.array(a, "f"), np.array([b], "f"))["why"] for a, b in cases)
    assert clean is None
    assert "trap overflowed" in overflow
    assert "forward pass" in fault
