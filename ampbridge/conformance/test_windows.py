"""Clipping and accumulation."""

import math

import numpy as np
import pytest
from pytest import approx

from ampbridge import DynamicScale, Policy, optim
from ampbridge.conformance.harness import Dictated


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_clips_the_unscaled_global_norm(harness, arithmetic):
    policy = Policy("float16", loss_scale=1024, clip_norm=1, arithmetic=arithmetic)
    run = harness.dictated(policy, optim.SGD(1), {"a": 0, "b": 0})
    assert run.step(3, 4).grad_norm == 5
    assert (run["a"], run["b"]) == approx((-0.6, -0.8))
    assert run.step(-0.3, -0.4).grad_norm == approx(0.5)
    assert (run["a"], run["b"]) == approx((-0.3, -0.4))


@pytest.mark.parametrize(("dtype", "size"), [("float16", 60000), ("float32", 1e20)])
def test_clips_a_norm_whose_square_overflows(harness, dtype, size):
    run = harness.dictated(
        Policy(dtype, level="O2", loss_scale=None, clip_norm=1), optim.SGD(1), {"w": [0, 0]}
    )
    assert run.step([size, size]).grad_norm == approx(size * math.sqrt(2))
    assert run["w"] == approx([-math.sqrt(0.5)] * 2)


def test_measures_a_norm_whose_square_underflows(eager):
    run = eager.dictated(Policy("float32"), weights={"w": [0, 0]})
    assert run.step([3e-30, 4e-30]).grad_norm == approx(5e-30, rel=1e-6, abs=0)


def test_a_long_window_is_summed_in_float32(eager):
    run = eager.dictated(Policy("bfloat16", level="O2", accumulate=1000))
    reports = [run.step(1) for _ in range(1000)]
    assert not any(r.applied or r.skipped for r in reports[:-1])
    assert reports[-1].grad_norm == 1
    assert run["w"] == approx(0.9)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_windows_of_a_large_weight_are_weighted_means(eager, level):
    """Large enough for a backend's fused kernels. The micro-batch of weight 0 is NaN."""
    size, rng = 2**19 + 3, np.random.default_rng(0)
    policy = Policy("float16", level=level, loss_scale=64, accumulate=3)
    run = eager.dictated(policy, optim.SGD(1), {"w": np.zeros(size)}, keyword="weight")
    expected = np.zeros(size)
    for _ in range(2):
        first, second = rng.integers(-9, 9, (2, size)) / 8
        run.step(first, then=1)
        run.step(np.full(size, np.nan), then=0)
        assert run.step(second, then=3).applied
        expected -= (first + 3 * second) / 4
    np.testing.assert_array_equal(run.amp.master_weights()["w"], expected)


def test_a_window_is_dropped_whole(harness):
    run = harness.dictated(Policy("float16", loss_scale=DynamicScale(1024), accumulate=2))
    reports = [run.step(1), run.step(1, overflow=True), run.step(3), run.step(5)]
    assert [(r.applied, r.skipped) for r in reports] == [(0, 0), (0, 1), (0, 0), (1, 0)]
    assert [r.scale for r in reports] == [1024, 512, 512, 512]
    assert run["w"] == approx(0.6)
    assert not run.step(math.nan).skipped
    assert run.step(1).forward_fault


def test_weights_give_the_mean_over_items_and_flush_ends_a_short_window(harness):
    run = harness.dictated(Policy("float16", accumulate=3), keyword="weight")
    run.step(4, then=1)
    run.step(math.nan, then=0)  # the mean loss of a micro-batch with no items
    assert run.step(0, then=3).grad_norm == 1
    assert run["w"] == approx(0.9)
    empty = run.flush()
    assert (empty.applied, empty.skipped) == (False, False)
    run.step(1, then=1)
    run.step(4, then=2)
    assert run.flush().grad_norm == 3
    assert run["w"] == approx(0.6)
    assert [run.step(1, then=1).applied for _ in range(3)] == [False, False, True]


def test_the_outside_scale_may_change_within_a_window(harness):
    run = harness.dictated(Policy("float16", level="O2", accumulate=2), keyword="scale")
    run.step(1, then=1024)
    assert run.step(3, then=4).grad_norm == 2


def test_a_weight_used_only_early_in_the_window_is_updated(harness):
    both = harness.dictated(Policy("float32", accumulate=2), optim.SGD(0.1, 0.5), {"a": 1, "b": 1})
    only_a = Dictated(harness.kit, both.model, both.amp, ["a"], None)
    both.step(1, 4)
    only_a.step(1)
    assert (both["a"], both["b"]) == approx((0.9, 0.8))
    only_a.step(1)
    only_a.step(1)
    assert (both["a"], both["b"]) == approx((0.75, 0.8))


def test_editing_the_windows_gradients_cannot_hide_an_overflow(harness):
    def edit(gradients):
        return {"w": gradients["w"] + gradients["w"]}

    run = harness.dictated(Policy("float16", accumulate=2, clip_norm=100), edit_gradients=edit)
    run.step(1)
    assert run.step(3).grad_norm == 4
    assert run["w"] == approx(0.6)
    run.step(1, overflow=True)
    assert run.step(1).overflowed == ("trap",)
    assert run["w"] == approx(0.6)
