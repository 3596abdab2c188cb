import dataclasses
import inspect
import math
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ampbridge import DynamicScale, Policy, SettingError, StaticScale, presets
from support import SAVED_STATES, TRACES, replay_saved_state, replay_trace


@pytest.mark.parametrize("dialect", TRACES)
def test_every_recorded_trace(harness, dialect):
    for case in TRACES[dialect]["cases"]:
        replay_trace(harness, dialect, case)


def test_presets_have_the_originals_names_and_defaults():
    assert sorted(TRACES) == [name for name in presets.__all__ if name != "from_state"]
    assert len(TRACES) == 17
    for dialect, trace in TRACES.items():
        parameters = inspect.signature(getattr(presets, dialect)).parameters.values()
        assert {p.name: p.default for p in parameters if p.default is not p.empty} == trace["defaults"]


@pytest.mark.parametrize("dialect", SAVED_STATES)
def test_every_saved_state(harness, dialect):
    for case in SAVED_STATES[dialect]["cases"]:
        replay_saved_state(harness, dialect, case)


def test_settings_in_a_saved_state_win():
    state = {"scale": np.array([8.0]), "growth_factor": 4, "growth_interval": 7, "_growth_tracker": 3}
    rule = presets.from_state("torch", state, growth_interval=100, backoff_factor=0.25)
    assert (rule.init_scale, rule.growth_factor, rule.growth_interval, rule.backoff_factor) == (8, 4, 7, 0.25)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        *((lambda v=v: DynamicScale(v), "init_scale") for v in (0, -1, math.nan, math.inf, 1e-40, "8", True)),
        (lambda: DynamicScale(4, min_scale=8, max_scale=2), "min_scale.*above max_scale"),
        (lambda: DynamicScale(4, min_scale=8), "init_scale.*between"),
        (lambda: DynamicScale(growth_factor=0.5), "growth_factor"),
        (lambda: DynamicScale(backoff_factor=2), "backoff_factor"),
        (lambda: DynamicScale(growth_interval=2.5), "growth_interval"),
        (lambda: DynamicScale(forgive_on="cleen"), "'clean'"),
        (lambda: StaticScale(0), "StaticScale"),
        (lambda: presets.keras(init_scale=2), "'initial_scale'"),
        (lambda: presets.keras(initial_scale=-1), "initial_scale=-1"),
        (lambda: presets.jmp(), "loss_scale"),
        (lambda: presets.deepspeed(1, min_scale=2), "min_scale"),
        (lambda: presets.fairseq(1e-4), "min_loss_scale"),
        (lambda: presets.from_state("torch", {}), "lacks 'scale'"),
        (lambda: presets.from_state("torch", {"scale": "x", "_growth_tracker": 0}), "one number"),
        (lambda: presets.from_state("torch", {"scale": 0.0, "_growth_tracker": 0}), "init_scale"),
        (lambda: presets.from_state("deepspeed", {"dynamic": False}), "static"),
        (lambda: presets.from_state("jmp", {}), "dialect"),
    ],
)
def test_wrong_settings_are_refused_by_name(make, cause):
    with pytest.raises(SettingError, match=cause):
        make()


def by_the_book(rule, overflows):
    """The machine as docs/scalers.md states it, with branches and in Python's own numbers."""
    scale, streak, strikes, age = rule.init_scale, -rule.growth_delay, 0, 0
    for overflow in overflows:
        age += 1
        if overflow:
            streak, strikes = -rule.growth_delay, strikes + 1
            if strikes >= rule.hysteresis and strikes / age >= rule.tolerance:
                scale, age = max(scale * rule.backoff_factor, rule.min_scale), 0
                strikes = 0 if rule.rearm else strikes
        else:
            streak, strikes = streak + 1, 0 if rule.forgive_on == "clean" else strikes
            if streak >= rule.growth_interval:
                if scale * rule.growth_factor <= rule.max_scale or rule.clamp_at_max:
                    scale = min(scale * rule.growth_factor, rule.max_scale)
                streak, age, strikes = 0, 0, 0 if rule.forgive_on == "growth" else strikes
        yield scale


RULES = st.builds(
    DynamicScale,
    init_scale=st.sampled_from([1.0, 3.0, 64.0]),
    growth_factor=st.sampled_from([2, 4, 2**100]),
    backoff_factor=st.sampled_from([0.5, 0.25, 2.0**-100]),
    growth_interval=st.integers(1, 4),
    min_scale=st.sampled_from([2.0**-126, 0.75, 1]),
    max_scale=st.sampled_from([64, 100, 2.0**127]),
    clamp_at_max=st.booleans(),
    growth_delay=st.integers(0, 2),
    hysteresis=st.integers(1, 3),
    forgive_on=st.sampled_from(["clean", "growth", "never"]),
    rearm=st.booleans(),
    tolerance=st.sampled_from([0, 0.25, 0.5, 1]),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(RULES, st.lists(st.booleans(), min_size=10, max_size=40))
def test_the_machine_follows_its_rule_and_stays_within_its_limits(harness, rule, overflows):
    run = harness.dictated(Policy("float16", loss_scale=rule))
    with warnings.catch_warnings(action="ignore"):
        scales = [run.step(0, overflow=overflow).scale for overflow in overflows]
    assert scales == list(by_the_book(rule, overflows))
    assert rule.min_scale <= min(scales) <= max(scales) <= rule.max_scale


def test_defaults():
    rule = Policy("float16").scale_rule
    assert dataclasses.astuple(rule)[:6] == (2**16, 2, 0.5, 2000, 2**-14, 2**32)
    assert Policy("bfloat16").scale_rule == Policy("float16", loss_scale="none").scale_rule == StaticScale(1)
