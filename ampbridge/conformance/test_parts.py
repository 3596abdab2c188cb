"""`autocast`, `backward` and `update` in a loop of the user's own, and looking without training."""

import io
import re

import numpy as np
import pytest
from pytest import approx

from ampbridge import AmpError, DynamicScale, Logger, Policy, SettingError, optim
from ampbridge.conformance.harness import assert_same_state, batches, floats


def backward(run, *batch, **settings):
    with run.kit.recording() as tape, run.amp.autocast():
        loss = run.loss_fn(*batch)
    run.amp.backward(loss, tape=tape, **settings)


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_the_parts_equal_the_step(eager, arithmetic):
    policy = Policy("float16", level="O2", loss_scale=DynamicScale(256), accumulate=2, arithmetic=arithmetic)
    whole, parts = (eager.network(policy, optim.AdamW(0.01)) for _ in range(2))
    step = parts.reporting(lambda *batch: (backward(parts, *batch), parts.amp.update())[1])
    reports = [(whole.run(*batch), step(*batch)) for batch in batches(8, overflows=[2])]
    assert all(a.loss == b.loss and a.skipped == b.skipped for a, b in reports)
    assert sum(a.skipped for a, _ in reports) == 1
    assert_same_state(whole.amp.state_dict(), parts.amp.state_dict())


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_update_inside_an_open_region_is_seen(eager, level, arithmetic):
    run = eager.product(Policy("bfloat16", level=level, arithmetic=arithmetic), 1, optim.SGD(0.5))

    def twice(one):
        with run.amp.autocast():
            with run.kit.recording() as tape:
                loss = run.loss_fn(one, one)
            run.amp.backward(loss, tape=tape)
            run.amp.update()
            return {"second": run.loss_fn(one, one), "third": run.amp.step(run.loss_fn, one, one).loss}

    assert eager.kit.function(twice)(floats([[1]])) == {"second": 0.5, "third": 0.5}
    assert run["w"] == 0


def test_gradients_are_unscaled_once_and_further_losses_add_to_them(eager):
    run = eager.dictated(Policy("float16", level="O2", loss_scale=1024))

    def loop(bait, one, three):
        backward(run, bait, one)
        first, again = run.amp.gradients()["w"], run.amp.gradients()["w"]
        run.amp.gradients()["w"] = first + again
        backward(run, bait, three, scale=8)
        return run.amp.update()

    report = run.reporting(loop)(0, [1], [3])
    assert (report.loss, report.grad_norm) == (4, 5)
    assert run["w"] == approx(0.5)


def test_replacing_a_gradient_cannot_hide_its_overflow(eager):
    run = eager.dictated(Policy("float16", level="O2", loss_scale=1024), weights={"w": 1, "v": 1})

    def loop(*batch):
        backward(run, *batch)
        run.amp.gradients()["w"] = run.amp.gradients()["v"]
        return run.amp.update()

    assert run.reporting(loop)(0, [100], [1]).overflowed == ("w",)


def test_parts_out_of_order_are_refused(eager, tmp_path):
    run = eager.dictated(Policy("float16"))

    def loop(bait, one):
        with pytest.raises(AmpError, match="amp.backward"):
            run.amp.update()
        backward(run, bait, one)
        for action in (lambda: run.amp.step(run.loss_fn, bait, one), lambda: run.amp.save(tmp_path / "x")):
            with pytest.raises(AmpError, match="amp.update"):
                action()
        return run.amp.update()

    assert run.reporting(loop)(0, [1]).applied
    assert run["w"] == approx(0.9)


def test_backward_works_or_is_refused_with_the_cure_as_the_backend_declares(eager):
    run = eager.dictated(Policy("bfloat16"))
    step = run.reporting(lambda *batch: (backward(run, *batch), run.amp.update())[1])
    if run.amp.model_state.backend.differentiates_values:
        assert step(0, [1]).applied
    else:
        with pytest.raises(AmpError, match=r"amp.backward.*amp.step\(loss_fn"):
            step(0, [1])
        assert run.step(1).applied
    assert run["w"] == approx(0.9)


def test_bad_arguments_to_step_change_nothing(eager):
    run = eager.dictated(Policy("float16", accumulate=2))
    before = run.amp.state_dict()

    def attempts(bait, one, pair):
        for loss_fn, cause in (
            (lambda *_: pair, "one element"),
            (lambda *_: 1.0, "float"),
            (one, "function"),
        ):
            with pytest.raises(SettingError, match=cause):
                run.amp.step(loss_fn, bait, one)
        for name, value in (("weight", -1), ("weight", "a"), ("scale", 0), ("scale", float("nan"))):
            with pytest.raises(SettingError, match=name):
                run.amp.step(run.loss_fn, bait, one, **{name: value})
        with pytest.raises(SettingError, match="warp"):
            run.amp.compile(run.loss_fn, "warp")
        return {}

    eager.kit.function(attempts)(np.zeros((), np.float32), floats(1), floats([1, 2]))
    assert_same_state(before, run.amp.state_dict())


def test_evaluation_casts_and_leaves_the_scale_alone(harness):
    run = harness.product(Policy("float16", loss_scale=DynamicScale(4, growth_interval=2)), 1, optim.SGD(0))

    def evaluate(x, slope):
        with run.amp.autocast():
            return {"loss": run.loss_fn(x, slope)}

    evaluation = harness.kit.function(evaluate)
    assert run.run([[1]], [[1]]).scale == 4
    assert [evaluation(floats([[x]]), floats([[1]]))["loss"] for x in (2049, 1e6)] == [2048, np.inf]
    assert run.run([[1]], [[1]]).scale == 8


def test_the_table_of_gradients(harness):
    run = harness.product(Policy("float16", level="O2", loss_scale=4), [[1, 1, 1, 1, 1]])
    tables = []

    def inspect(*batch):
        tables.append(run.amp.inspect_gradients(run.loss_fn, *batch))
        return {"values": tables[0].values}

    before = run.amp.state_dict()
    values = harness.kit.function(inspect)(floats([[1]]), floats([[0, 1e-10, 1e-6, 1, 65504 / 32]]))["values"]
    (row,) = tables[0].rows(values)
    assert row == ("w", 0.25, 0.25, approx(3), False)
    assert "25.0%" in tables[0].format(values)
    assert_same_state(before, run.amp.state_dict())


def test_extras_and_the_logger(harness):
    plain = harness.dictated(Policy("float16"))

    def loss_fn(bait, gradient):
        loss = plain.loss_fn(bait, gradient)
        return loss, {"words": loss + loss}

    step, output = harness.kit.step(plain.amp, loss_fn), io.StringIO()
    logger = Logger(every=2, file=output)
    fetch = harness.kit.function(lambda *batch: logger.fetches(step(*batch)))
    for _ in range(5):
        logger.log(fetch(np.zeros((), np.float32), floats(1)), samples=8)
    lines = [re.sub(r"samples/s [\d.]+", "speed", line) for line in output.getvalue().splitlines()]
    assert lines == [
        "step 2  speed  loss 0.9  words 1.8  lr 0.1  scale 65536  grad_norm 1  skipped 0",
        "step 4  speed  loss 0.7  words 1.4  lr 0.1  scale 65536  grad_norm 1  skipped 0",
    ]
