"""Recorded traces through real training steps.

The core's tests replay all of them. A run in a graph costs up to seconds to build, so a sample is replayed
here unless AMPBRIDGE_THOROUGH is set.
"""

import pytest

from support import SAVED_STATES, THOROUGH, TRACES, replay_saved_state, replay_trace


def sample(cases):
    """The short case with the most changes of scale, preferring one that ends in an abort."""
    if THOROUGH:
        return cases
    short = [case for case in cases if len(case["overflow"]) <= 100]
    return [max(short, key=lambda case: (case.get("raises_at") is not None, len(set(case["scale_after"]))))]


@pytest.mark.parametrize("dialect", TRACES)
def test_each_dialect(ampbridge_eager_rig, dialect):
    for case in sample(TRACES[dialect]["cases"]):
        replay_trace(ampbridge_eager_rig, dialect, case)


@pytest.mark.parametrize("dialect", ["fairseq", "deepspeed", "tf_contrib", "onnxruntime"])
def test_the_dialects_that_use_every_field_in_every_mode(ampbridge_rig, dialect):
    for case in sample(TRACES[dialect]["cases"]):
        replay_trace(ampbridge_rig, dialect, case)


@pytest.mark.parametrize("dialect", ["megatron", "deepspeed"])
def test_going_on_from_a_saved_state(ampbridge_rig, dialect):
    replay_saved_state(ampbridge_rig, dialect, SAVED_STATES[dialect]["cases"][0])
