"""The verdict on two loss logs."""

import numpy as np
import pytest


def test_drift_matches_and_a_leap_does_not(compare):
    losses = np.linspace(3, 1, 300)
    drift = np.random.default_rng(0).normal(size=300) * np.linspace(1e-6, 1e-3, 300)
    assert compare(losses, losses + drift)["match"]
    assert compare(losses, losses.round(2))["match"]
    assert compare(losses, losses + drift, "--tolerance", "0")["first_difference"]["step"] == 1
    leap = losses + 0.002 * (np.arange(300) >= 200)
    assert compare(losses, leap)["first_difference"]["step"] == 201
    assert compare(losses, leap, "--tolerance", "0.01")["match"]
    assert compare([1, 0.9], [1, 0.8])["summary"][1] == "The loss is 0.9 in A and 0.8 in B."


def test_amplified_rounding_in_logs_has_a_horizon_and_a_bias_has_none(compare):
    losses, steps = np.linspace(3, 1, 400), np.arange(400)
    growth = np.minimum(1e-5 * 1.05**steps, 0.1)
    drifted = losses + growth * np.random.default_rng(0).normal(size=400)
    result = compare(losses, drifted)
    assert result["match"]
    assert 150 < result["horizon"]["step"] < 200
    assert compare(losses, losses + growth)["horizon"] is None
    assert not compare(losses, losses + growth)["match"]
    assert not compare(losses, drifted, "--tolerance", "0.03")["match"]
    assert "mean" in compare(losses, drifted + 0.6 * (steps > 300))["first_difference"]["what"]
    assert compare(losses, np.where(steps == 300, np.nan, drifted))["first_difference"]["step"] == 301


@pytest.mark.parametrize(
    ("a", "b", "summary"),
    [
        ([np.nan] * 2, [np.nan] * 2, "No match: no loss is finite"),
        ([1, np.nan], [1, np.nan], "Match"),
        ([1, np.inf], [1, 2], "step 2, stage forward"),
        ([3, 2, 1], [3, 2], "step 3, stage length"),
        ([3, 2, 1], "step,loss\n1,3\n3,1\n4,1\n5,1", "step 2, stage length"),
        ([3, 2, 1], "step,loss\n0,3\n1,2\n2,1", "Match: 3 steps"),
        ([5, 4, 3, 2, 1], "step,loss\n2,4\n4,2", "Match: 2 steps"),
        ("loss,skipped\n1,no\n1,no", "loss,skipped\n1,false\n1,TRUE", "step 2, stage scale"),
        ("loss,skipped\n1,1", "loss,skipped\n1,1", "every step was skipped"),
        ("loss,scale\n1,6.55e4\n1,65536", "loss,loss_scale\n1,65536\n1,32768", "step 2, stage scale"),
    ],
)
def test_verdicts(compare, a, b, summary):
    assert summary in compare(a, b)["summary"][0]
