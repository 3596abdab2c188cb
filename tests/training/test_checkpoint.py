"""Version 2 of the checkpoint, which only a run that needs it writes."""

import json

import pytest

from ampbridge import CheckpointError, Policy, optim
from support import DATA


def two_optimizers(harness):
    optimizers = [optim.SGD(0.1, 0.5, params=["a", "trap"]), optim.SGD(0.1, 0.5, params=["b"])]
    weights, policy = {"a": 1, "b": 1, "base": [1, 2]}, Policy("float16", loss_scale=8, accumulate=2)
    run = harness.dictated(policy, optimizers, weights, used=["a", "b"], frozen=["base"])
    step = harness.kit.step(run.amp, run.loss_fn)
    return run, [run.reporting(lambda *batch, o=o: step(*batch, optimizer=o)) for o in optimizers]


def test_version_2_still_opens(harness):
    """It was saved with frozen=False, after two micro-batches for `a` and one for `b`, with gradients of 1."""
    run, (train_a, train_b) = two_optimizers(harness)
    run.amp.load(DATA / "formats" / "checkpoint-2.safetensors")
    assert [step(0, [1], [3]).applied for step in (train_b, train_a, train_a)] == [True, False, True]
    assert (run["a"], run["b"]) == (pytest.approx(0.75), pytest.approx(0.8))


def test_a_run_that_needs_nothing_new_writes_version_1(harness):
    run, (train_a, _) = two_optimizers(harness)
    versions = [
        json.loads(run.amp.state_dict(frozen=frozen)["header"])["version"] for frozen in (True, False)
    ]
    train_a(0, [1], [1])
    assert [*versions, json.loads(run.amp.state_dict()["header"])["version"]] == [1, 2, 2]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("left_out", ["weight/base"], "'left_out' of its header is damaged"),
        ("left_out", {"weight/other": "0"}, "'other' is not in this model"),
        ("left_out", {}, "lacks the master weight 'base'"),
        ("counters", [1], "'counters' of its header is damaged"),
        ("trainable", "ab", "'trainable' of its header is damaged"),
        ("window_optimizer", 2, "'window_optimizer' of its header is damaged"),
        ("framework", "other", "frozen=False"),
        ("open_window", 10**400, "too long"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_header_is_refused_with_its_cause(harness, key, value, cause):
    amp = two_optimizers(harness)[0].amp
    state = amp.state_dict(frozen=False)
    with pytest.raises(CheckpointError, match=cause):
        amp.load_state_dict({**state, "header": json.dumps({**json.loads(state["header"]), key: value})})
