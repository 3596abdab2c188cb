"""The model may change during a run. A plain loop is the reference."""

import numpy as np
import pytest

from ampbridge import CheckpointError, DynamicScale, Policy, optim
from ampbridge.conformance.harness import Dictated, assert_same_state, floats
from ampbridge.conformance.reference import PlainAdamW, assert_close

POLICY = Policy("float16", level="O2", loss_scale=DynamicScale(8, growth_interval=2), ema_decay=0.5)
START = {"w": [1, 2], "ice": [3]}


def using(run, *names):
    """The same run under a new loss function, which a graph of the user's own needs after a change."""
    return Dictated(run.kit, run.model, run.amp, names, None)


def plain():
    reference = PlainAdamW()
    for name, value in START.items():
        reference.put(name, value)
    return reference


def test_an_unfrozen_weight_starts_afresh_and_all_else_goes_on(harness):
    schedule, reference = optim.WarmupPolynomial(0, 10), plain()
    run = harness.dictated(POLICY, optim.AdamW(0.1), START, frozen=["ice"], scheduler=schedule)
    for update in range(6):
        if update == 3:
            harness.kit.set_trainable(run.model, "ice", True)
            run = using(run, "w", "ice")
        report = run.step([1, -update], [2 + update])
        reference.update(
            {"w": [1, -update]} | ({"ice": [2 + update]} if update >= 3 else {}), 1 - update / 10
        )
    assert report.scale == 64
    assert set(run.amp.trainable_names) == {"w", "ice", "trap"}
    assert_close(run.amp.master_weights(), reference.weights)
    assert_close(run.amp.averaged_weights(), reference.average)


def test_a_weight_keeps_its_moments_and_its_count_while_it_is_frozen(harness):
    run, reference = harness.dictated(POLICY, optim.AdamW(0.1), START), plain()
    for update, trains in enumerate([True, False, False, True, True]):
        if update in (1, 3):
            harness.kit.set_trainable(run.model, "ice", trains)
            run = using(run, "w", "ice")
        run.step([1, update], [update - 1])
        reference.update({"w": [1, update]} | ({"ice": [update - 1]} if trains else {}))
    assert_close(run.amp.master_weights(), reference.weights)


@pytest.mark.parametrize(("name", "value"), [("new", [5, 6]), ("ice", [5]), ("ice", [5, 6, 7])], ids=str)
def test_a_weight_is_added_or_replaced_in_mid_window(harness, name, value):
    policy = Policy("bfloat16", accumulate=2, ema_decay=0.5)
    run, reference = harness.dictated(policy, optim.AdamW(0.1), START), plain()
    for _ in range(3):
        run.step([1, 2], [4])
    reference.update({"w": [1, 2], "ice": [4]})
    harness.kit.put(run.model, name, floats(value))
    reference.put(name, value)
    run = using(run, "w", name)
    assert [run.step([3, 2], np.full(len(value), size)).applied for size in (2, 4, 8)] == [True, False, True]
    reference.update({"w": [2, 2], "ice": [2], name: [1]})
    reference.update({"w": [3, 2], name: [6]})
    assert_close(run.amp.master_weights(), reference.weights)
    assert_close(run.amp.averaged_weights(), reference.average)


def test_a_compiled_step_follows_the_model(harness):
    run, kit = harness.dictated(Policy("bfloat16"), weights=START, frozen=["ice"]), harness.kit
    step = kit.step(run.amp, run.loss_fn)
    for trains in (False, True, False):
        kit.set_trainable(run.model, "ice", trains)
        run.reporting(step)(0, [1, 1], [1])
    assert (run["w"], run["ice"]) == (pytest.approx([0.7, 1.7]), pytest.approx(2.9))


@pytest.mark.parametrize("kind", ["neutral", "adamw"])
def test_a_checkpoint_from_before_an_unfreezing_loads_after_it(eager, kind):
    def started(frozen):
        optimizer = optim.AdamW(0.1) if kind == "neutral" else eager.native(kind)
        return eager.dictated(
            Policy("bfloat16", accumulate=2, ema_decay=0.5), optimizer, START, frozen=frozen
        )

    unbroken, resumed = started(["ice"]), started([])
    for _ in range(5):
        unbroken.step([1, 2], [3])
    resumed.amp.load_state_dict(unbroken.amp.state_dict())
    eager.kit.set_trainable(unbroken.model, "ice", True)
    for run in (unbroken, resumed):
        for size in range(5):
            run.step([size, 1], [size])
    assert resumed["ice"] < 2.9
    assert_close(resumed.amp.master_weights(), unbroken.amp.master_weights())
    assert_close(resumed.amp.averaged_weights(), unbroken.amp.averaged_weights())


def test_a_checkpoint_keeps_the_counts_of_weights_that_were_frozen_or_joined(eager, tmp_path):
    unbroken, kit = eager.dictated(POLICY, optim.AdamW(0.1), START, frozen=["ice"]), eager.kit
    for name, trains in [("ice", False), ("ice", True), ("w", False), ("w", False)]:
        kit.set_trainable(unbroken.model, name, trains)
        unbroken.step([1, 2], [3])
    unbroken.amp.save(tmp_path / "run")
    resumed = eager.dictated(POLICY, optim.AdamW(0.1), START, frozen=["w"])
    state = unbroken.amp.state_dict()
    with pytest.raises(CheckpointError, match="missed0"):
        resumed.amp.load_state_dict({k: v for k, v in state.items() if k != "counter/missed0"})
    assert "w" not in resumed.amp.trainable_names
    resumed.amp.load(tmp_path / "run")
    for run in (unbroken, resumed):
        run.step([2, 2], [1])
        kit.set_trainable(run.model, "w", True)
        run.step([-1, 2], [1])
    assert_same_state(resumed.amp.state_dict(), unbroken.amp.state_dict())


def test_a_weight_is_unfrozen_between_two_losses_of_one_micro_batch(eager):
    run, kit = eager.dictated(Policy("float16", loss_scale=8), weights=START, frozen=["ice"]), eager.kit

    def backward(*batch):
        with kit.recording() as tape, run.amp.autocast():
            loss = run.loss_fn(*batch)
        run.amp.backward(loss, tape=tape)
        return {}

    kit.function(backward)(*map(np.float32, (0, [1, 1], [1])))
    kit.set_trainable(run.model, "ice", True)
    kit.function(backward)(*map(np.float32, (0, [1, 2], [4])))
    assert run.amp.update().applied
    assert (run["w"], run["ice"]) == (pytest.approx([0.8, 1.7]), pytest.approx(2.6))
