"""The calls that real loops need: one optimizer at a time, keyword batches, the average and small checkpoints."""

import numpy as np
import pytest

from ampbridge import AmpError, CheckpointError, Policy, SettingError, TrainingAborted, optim
from ampbridge.conformance.harness import Dictated, assert_same_state, batches, floats
from ampbridge.conformance.reference import PlainAdamW, assert_close


def two_players(harness, policy, **settings):
    """A run with an optimizer each for `d` and `g`, and a step for each. Only `d`'s can overflow."""
    optimizers = [optim.AdamW(0.1, params=["d", "trap"]), optim.AdamW(0.1, params=["g"])]
    run = harness.dictated(policy, optimizers, {"d": 1, "g": 2}, **settings)
    step = harness.kit.step(run.amp, run.loss_fn)
    return run, [run.reporting(lambda *batch, o=o: step(*batch, optimizer=o)) for o in optimizers]


def test_each_optimizer_updates_alone_with_its_own_count_norm_and_schedule(harness):
    policy = Policy("float16", loss_scale=8, ema_decay=0.5)
    run, (train_d, train_g) = two_players(harness, policy, scheduler=optim.WarmupPolynomial(0, 10))
    d, g = PlainAdamW(), PlainAdamW()
    d.put("d", 1)
    g.put("g", 2)
    for turn in range(3):
        for repeat in range(2):
            assert train_d(0, [turn + 1], [100]).grad_norm == turn + 1
            d.update({"d": turn + 1}, 1 - (2 * turn + repeat) / 10)
        report = train_g(3e38, [100], [3 - turn])  # The overflow is in the other optimizer's weight.
        assert (report.applied, report.lr) == (True, pytest.approx(0.1 - turn / 100))
        g.update({"g": 3 - turn}, 1 - turn / 10)
    assert_close(run.amp.master_weights(), d.weights | g.weights)
    assert_close(run.amp.averaged_weights(), d.average | g.average)


def test_a_run_whose_optimizers_take_turns_resumes_in_mid_window(eager):
    policy = Policy("bfloat16", accumulate=2)
    (unbroken, steps), (resumed, again) = two_players(eager, policy), two_players(eager, policy)
    for player in (0, 0, 0, 0, 1):
        steps[player](0, [1], [2])
    resumed.amp.load_state_dict(unbroken.amp.state_dict())
    with pytest.raises(SettingError, match="same for all micro-batches"):
        again[0](0, [1], [2])
    for run, train in ((unbroken, steps), (resumed, again)):
        assert run.flush().applied
        assert [train[player](0, [3], [-1]).applied for player in (0, 0, 1, 1)] == [False, True] * 2
    assert_same_state(resumed.amp.state_dict(), unbroken.amp.state_dict())
    with pytest.raises(SettingError, match="one of those"):
        resumed.amp.step(resumed.loss_fn, optimizer=optim.SGD())


def test_one_optimizers_updates_do_not_hide_that_the_other_is_stuck(eager):
    run, (train_d, train_g) = two_players(
        eager, Policy("float16", loss_scale=8, stuck_after=3, on_stuck="raise")
    )
    for _ in range(2):
        assert train_d(3e38, [1], [1]).skipped
        assert train_g(0, [1], [1]).applied
    with pytest.raises(TrainingAborted, match="stuck"):
        [train_d(3e38, [1], [1]), run.amp.check()]


def parts(run, *arrays, look=False, **keywords):
    """One micro-batch in a loop of the user's own, which reads no report."""

    def build(*batch):
        with run.kit.recording() as tape, run.amp.autocast():
            loss = run.loss_fn(*batch)
        run.amp.backward(loss, tape=tape, **keywords)
        if look:
            run.amp.gradients()
        run.amp.update()
        return {}

    run.kit.function(build)(*(np.asarray(array, np.float32) for array in arrays))


def test_alarms_reach_a_loop_that_reads_no_report(eager):
    run = eager.dictated(Policy("float16", stuck_after=3, on_stuck="raise"))
    with pytest.raises(TrainingAborted, match="stuck"):
        [parts(run, 0, [np.nan]) for _ in range(110)]


class Output:
    def __init__(self, loss, seen):
        self.loss, self.seen = loss, seen


@pytest.mark.parametrize("result", [dict, Output])
def test_keywords_go_to_the_loss_function_which_may_return_an_object(harness, result):
    run, kit = harness.dictated(Policy("bfloat16")), harness.kit

    def model(first, *, second, third):
        return result(loss=kit.total(kit.weight(run.model, "w"), first + second + second), seen=third + first)

    step = kit.step(run.amp, model)
    report = run.reporting(lambda a, b, c: step(a, third=c, second=b))([1], [2], [7])
    assert (report.loss, report.seen, run["w"]) == (5, [8], pytest.approx(0.5))


def test_the_model_holds_the_average_for_a_block_and_the_run_goes_on(eager):
    policy, data = Policy("bfloat16", level="O2", ema_decay=0.5, accumulate=2), batches(8)
    unbroken, run = (eager.network(policy, optim.AdamW(0.1)) for _ in range(2))
    for batch in data[:5]:
        unbroken.run(*batch)
        run.run(*batch)
    average = run.amp.averaged_weights()
    with pytest.raises(KeyError), run.amp.averaged():  # noqa: PT012 - an error must end the block well too
        assert_same_state(run.amp.master_weights(), average)
        with run.amp.autocast():  # In training mode, so it moves the running statistics.
            eager.kit.function(lambda *batch: {"loss": run.loss_fn(*batch)})(*data[0])
        for refused in (lambda: run.run(*data[0]), run.amp.state_dict, run.amp.export):
            with pytest.raises(AmpError, match="moving average"):
                refused()
        raise KeyError
    assert [run.run(*batch) for batch in data[5:]] == [unbroken.run(*batch) for batch in data[5:]]
    assert_same_state(run.amp.state_dict(), unbroken.amp.state_dict())


def test_a_checkpoint_without_frozen_weights_needs_the_same_ones(harness, tmp_path):
    def started(base):
        weights = {"w": 1, "base": base}
        return harness.dictated(Policy("bfloat16"), optim.AdamW(0.1), weights, used=["w"], frozen=["base"])

    base, path = np.arange(50_000), tmp_path / "adapter"
    unbroken = started(base)
    unbroken.step(1)
    unbroken.amp.save(path, frozen=False)
    assert path.stat().st_size < 4000
    unbroken.step(2)
    expected = unbroken.amp.state_dict()
    resumed = started(base)
    resumed.amp.load(path)
    resumed.step(2)
    assert_same_state(resumed.amp.state_dict(), expected)
    with pytest.raises(CheckpointError, match="'base' differs"):
        started(base[::-1]).amp.load(path)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_micro_batch_of_weight_0_leaves_the_running_statistics_alone(harness, accumulate):
    run, (good,) = harness.network(Policy("bfloat16", accumulate=accumulate)), batches(1)
    step = harness.kit.step(run.amp, run.loss_fn)
    weighted = run.reporting(lambda x, slope, weight: step(x, slope, weight=weight))
    weighted(*good, 1)
    before = harness.kit.statistics(run.model)
    report = weighted(good[0] * np.nan, good[1], 0)
    assert (report.applied, report.skipped) == (accumulate == 2, False)
    np.testing.assert_array_equal(harness.kit.statistics(run.model), before)


@pytest.mark.parametrize("empty_first", [False, True])
def test_a_weight_that_only_a_micro_batch_of_weight_0_used_is_not_decayed(harness, empty_first):
    optimizer, weights = optim.SGD(0.1, weight_decay=1), {"w": 1, "other": 1}
    run = harness.dictated(Policy("bfloat16", accumulate=2), optimizer, weights, used=["w"], keyword="weight")
    empty = Dictated(harness.kit, run.model, run.amp, ["w", "other"], "weight")
    steps = [lambda: run.step(1, then=1), lambda: empty.step(np.nan, np.nan, then=0)]
    assert [step().applied for step in steps[:: -1 if empty_first else 1]] == [False, True]
    assert (run["w"], run["other"]) == (pytest.approx(0.8), 1)


def test_reading_the_gradients_of_a_micro_batch_of_weight_0_causes_no_skip(eager):
    run = eager.dictated(Policy("bfloat16", accumulate=2))
    parts(run, 0, floats(np.nan), weight=0, look=True)
    assert run.step(1).applied
    assert run["w"] == pytest.approx(0.9)
