"""A resumed run is the unbroken run."""

import numpy as np
import pytest

from ampbridge import CheckpointError, DynamicScale, Policy, optim
from ampbridge.conformance.harness import assert_same_state, batches

POLICY = Policy(
    "float16", level="O2", loss_scale=DynamicScale(256, growth_interval=2), accumulate=3, ema_decay=0.9
)


@pytest.mark.parametrize(("kind", "stop"), [("neutral", 10), ("adamw", 9), ("momentum", 0), ("halving", 11)])
def test_a_second_copy_goes_on_with_the_same_bits(harness, kind, stop, tmp_path):
    optimizer = {
        "neutral": lambda model: (optim.AdamW(0.01), optim.WarmupCosine(1, 9)),
        "halving": lambda model: harness.kit.halving(model, 0.1),
    }.get(kind) or harness.native(kind, 0.01)
    data, path = batches(21, overflows=[4, 11]), tmp_path / "run.safetensors"
    unbroken = harness.network(POLICY, optimizer)
    for batch in data[:stop]:
        unbroken.run(*batch)
    unbroken.amp.save(path)
    expected = [unbroken.run(*batch) for batch in data[stop:]]
    final = unbroken.amp.state_dict()

    resumed = harness.network(POLICY, optimizer, seed=1)
    resumed.amp.load(path)
    assert repr([resumed.run(*batch) for batch in data[stop:]]) == repr(expected)
    assert {(r.applied, r.skipped) for r in expected} == {(0, 0), (1, 0), (0, 1)}
    assert_same_state(resumed.amp.state_dict(), final)

    resumed.run(*data[0])  # Going back also works in a run that is in mid-window.
    resumed.amp.load(path)
    assert repr([resumed.run(*batch) for batch in data[stop:]]) == repr(expected)


def test_a_master_and_a_frozen_weight_keep_their_float32_values(harness):
    policy = Policy("bfloat16", level="O2")
    state = harness.dictated(policy, weights={"w": 1.001, "ice": 2.001}, frozen=["ice"]).amp.state_dict()
    run = harness.dictated(policy, weights={"w": 0, "ice": 0}, frozen=["ice"])
    run.amp.load_state_dict(state)
    assert (run["w"], run["ice"]) == (float(np.float32(1.001)), float(np.float32(2.001)))
    assert run.step(1, 1).loss == 3


@pytest.mark.parametrize("native", [False, True], ids=["neutral", "native"])
def test_any_missing_or_misshapen_entry_is_named_and_nothing_is_loaded(eager, native):
    def started(seed, steps):
        run = eager.network(POLICY, eager.native("adamw") if native else optim.AdamW(), seed=seed)
        for batch in batches(steps):
            run.run(*batch)
        return run.amp

    state, amp = started(0, 7).state_dict(), started(1, 4)
    before = amp.state_dict()
    for key in state:
        lacking = {k: v for k, v in state.items() if k != key}
        for damaged in (lacking, {**state, key: np.zeros((3, 5), np.float32)}):
            with pytest.raises(CheckpointError) as caught:
                amp.load_state_dict(damaged)
            assert key.split("/", 1)[-1] in str(caught.value)
    assert_same_state(before, amp.state_dict())


def test_a_run_with_other_settings_refuses_the_state(eager):
    state = eager.network(Policy("float16", level="O2"), optim.AdamW()).amp.state_dict()
    others = {
        "dtype='float16'": (Policy("bfloat16", level="O2"), optim.AdamW()),
        "level='O2'": (Policy("float16"), optim.AdamW()),
        "AdamW": (Policy("float16", level="O2"), eager.native("sgd")),
        "average": (Policy("float16", level="O2", ema_decay=0.9), optim.AdamW()),
    }
    for cause, settings in others.items():
        with pytest.raises(CheckpointError, match=cause):
            eager.network(*settings).amp.load_state_dict(state)
