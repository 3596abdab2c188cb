"""`native` recordings: rounding error grows gradually, most bugs jump, and some are as small as rounding."""

import itertools

import numpy as np
import pytest

import ampbridge
from ampbridge import DynamicScale, Policy, StaticScale, optim
from ampbridge.comparison.compare import compare_files
from ampbridge.comparison.report.page import comparison_page
from ampbridge.comparison.report.verdict import comparison_json, verdict_lines

STEPS = 150
POLICY = Policy("float16", loss_scale=DynamicScale(1024))
GRADIENTS, NOISE = np.random.default_rng(0).normal(0, 0.01, (2, STEPS, 100))
AMPLIFIED = GRADIENTS + NOISE * np.minimum(1e-3 * 1.15 ** np.arange(STEPS), 1)[:, None]
"""A gap that grows by 15% a step, as rounding does in chaotic training. It is half of their size at step 46."""
CLOSE = GRADIENTS + 1e-3 * NOISE


@pytest.fixture(scope="module")
def record(harness, tmp_path_factory):
    """The loss is about 1, and `times` multiplies it. `times` and `lrs` are by step, from that step on."""
    folder, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def run(gradients, policy=POLICY, optimizer=None, *, overflows=(), times=None, lrs=None):
        optimizer, factor, path = optimizer or optim.SGD(0.1), 1, folder / str(next(numbers))
        session = harness.dictated(policy, optimizer, {"level": 1000, "w": np.linspace(-0.02, 0.02, 100)})
        with ampbridge.record(session.amp, path):
            for step, gradient in enumerate(gradients, 1):
                factor, optimizer.lr = (times or {}).get(step, factor), (lrs or {}).get(step, optimizer.lr)
                session.step(factor / 1000, gradient, overflow=step in overflows)
        return str(path)

    return run


@pytest.fixture(scope="module")
def original(record):
    return record(GRADIENTS)


def place(result):
    assert not result.matches
    return result.difference.step, result.difference.stage, result.difference.what


def test_amplified_rounding_is_a_match_that_says_how_far_it_looked(record, original):
    result = compare_files(original, record(AMPLIFIED))
    assert result.matches
    last = comparison_json(result)["horizon"]["step"]
    assert 40 <= last <= 55
    assert verdict_lines(result)[0].endswith(f"up to step {last}, and loosely after it.")
    assert f"Tensors were compared up to step {last}." in comparison_page(result)
    assert comparison_json(compare_files(original, record(CLOSE)))["horizon"] is None


def test_a_leap_is_a_defect_although_the_runs_drift(record, original):
    result = compare_files(original, record([*AMPLIFIED[:29], GRADIENTS[30]]))
    assert (place(result)[:2], result.horizon) == ((30, "gradient"), None)
    assert not result.difference.is_rounding


def test_a_gap_that_was_there_from_the_start_is_no_drift(record, original):
    result = compare_files(original, record(GRADIENTS[:6] * np.array([1.18] * 5 + [1.7])[:, None]))
    assert (place(result)[:2], result.horizon) == ((6, "gradient"), None)


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({"lrs": {70: 0.11}}, (70, "update", "the learning rate")),
        ({"times": {70: np.nan}}, (70, "forward", "the loss")),
        ({"times": {70: 4}}, (70, "forward", "the loss")),
        ({"times": {61: 1.2}}, (105, "forward", "the mean of the last 50 losses")),
        (
            {"policy": Policy("float16", loss_scale=DynamicScale(1024, 2, 0.5, 70))},
            (70, "scale", "the scale"),
        ),
        ({"overflows": range(70, 80)}, (76, "gradient", "the count of skips since the horizon")),
        ({}, (111, "length", "the last step")),
    ],
)
def test_what_is_still_found_after_the_horizon(record, original, changes, found):
    result = compare_files(original, record(AMPLIFIED[: min(found[0], 110)], **changes))
    assert result.horizon.step < 60
    assert place(result) == found


def test_a_tolerance_still_holds_after_the_horizon(record, original):
    result = compare_files(original, record(AMPLIFIED[:70], times={70: 1.1}), tolerance=0.05)
    assert (place(result), result.horizon.step < 60) == ((70, "forward", "the loss"), True)


def test_a_lone_overflow_after_the_horizon_ends_the_comparison_of_scales(record):
    a = record(GRADIENTS[:80], lrs={75: 0.05})
    result = compare_files(a, record(AMPLIFIED[:80], overflows=[70], lrs={76: 0.05}))  # at the same update
    assert result.matches
    assert "at step 70" in verdict_lines(result)[2]
    other_rule = Policy("float16", loss_scale=DynamicScale(1024, growth_interval=2001))
    result = compare_files(a, record(AMPLIFIED[:70], other_rule, overflows=[70]))
    assert place(result) == (70, "scale", "the scale's growth_interval")


def test_bfloat16_never_overflows_by_chance(record):
    policy = Policy("bfloat16", loss_scale=1024)
    result = compare_files(record(GRADIENTS[:70], policy), record(AMPLIFIED[:70], policy, overflows=[70]))
    assert (place(result), result.horizon.step < 60) == ((70, "gradient", "skipped"), True)


def test_a_lone_overflow_before_the_horizon_needs_evidence_of_the_edge(record):
    def outcome(together, gap=0.01):
        other = GRADIENTS[:8] + gap * NOISE[:8]
        return compare_files(
            record(GRADIENTS[:8], overflows=together), record(other, overflows=[*together, 7])
        )

    assert place(outcome([])) == (7, "gradient", "skipped")
    assert place(outcome([3], gap=0)) == (7, "gradient", "skipped")  # The losses are equal.
    result = outcome([3])
    assert result.matches
    assert (result.horizon.step, result.horizon.lone_overflow) == (6, 7)


def test_a_gradient_that_straddles_the_edge_of_float16(harness, tmp_path):
    def run(*slopes):
        session = harness.product(Policy("float16", loss_scale=StaticScale(1024)), [[1.0]], optim.SGD(1e-3))
        path = tmp_path / str(slopes)
        with ampbridge.record(session.amp, path):
            for slope in slopes:
                session.run([[2.0]], [[slope]])
        return str(path)

    assert compare_files(run(1, 31.97), run(1.001, 32.01)).horizon.lone_overflow == 2
    at_once = compare_files(run(31.97), run(32.01))
    assert (place(at_once), at_once.difference.is_rounding) == ((1, "gradient", "skipped"), True)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.SGD(0.1, 0.9), optim.SGD(0.1, 0.9, groups=[optim.Group(["w"], weight_decay=0.1)])),
        (optim.Adam(1e-3), optim.Adam(1e-3, groups=[optim.Group(["w"], lr_scale=1.02)])),
    ],
)
def test_a_slightly_wrong_step_shows_in_single_elements(record, ours, theirs):
    a = record(GRADIENTS[:12], optimizer=ours)
    assert compare_files(a, record(CLOSE[:12], optimizer=ours)).matches
    found = compare_files(a, record(CLOSE[:12], optimizer=theirs)).difference
    assert (found.step, found.stage, found.tensor) == (1, "update", "w")


def test_optimizer_settings_are_evidence_only_if_they_change_the_formula(record):
    a = record(GRADIENTS[:1], optimizer=optim.Adam(1e-3))
    same = optim.AdamW(1e-3, weight_decay=0, variant="paddle", spare_norms_and_biases=True)
    assert compare_files(a, record(CLOSE[:1], optimizer=same)).matches
    other = record(CLOSE[:1], optimizer=optim.Adam(1e-3, (0.9, 0.99)))
    assert place(compare_files(a, other)) == (1, "update", "the optimizer's betas")
    assert compare_files(a, other, tolerance=0.01).matches
