"""A step is all or nothing."""

import signal

import numpy as np
import pytest

from ampbridge import AmpError, AmpWarning, Policy, optim
from ampbridge.conformance.harness import assert_same_state, batches


@pytest.mark.parametrize("error", [ValueError, MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("whole", [True, False], ids=["step", "parts"])
def test_a_failure_in_the_loss_undoes_the_micro_batch(eager, whole, error):
    policy, data, kit = Policy("float16", level="O2", loss_scale=8, accumulate=2), batches(3), eager.kit
    unbroken, run = (eager.network(policy, optim.AdamW(0.1)) for _ in range(2))

    def failing(*batch):
        run.loss_fn(*batch)
        raise error

    def attempt(*batch):
        if whole:
            run.amp.step(failing, *batch)
        with kit.recording(), run.amp.autocast():
            failing(*batch)

    for x, slope in data:
        with pytest.raises(error):
            kit.function(attempt)(x * np.nan, slope)
        assert run.run(x, slope) == unbroken.run(x, slope)
    assert_same_state(run.amp.state_dict(), unbroken.amp.state_dict())


def sabotaged(harness, action):
    """A run whose update calls `action` after it has changed the first of its weights."""
    armed = []

    class Second(optim.SGD):
        def formula(self, *arguments):
            if armed:
                armed.pop()
                action()
            return super().formula(*arguments)

    optimizers = [optim.SGD(0.1, params=["a", "trap"]), Second(0.1, params=["b"])]
    # With an editor no backend keeps a traced update, so the formula is asked for on every step.
    run = harness.dictated(Policy("bfloat16"), optimizers, {"a": 1, "b": 1}, edit_gradients=lambda g: None)
    run.step(1, 1)
    armed.append(True)
    return run


def test_ctrl_c_waits_for_the_update(eager):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run = sabotaged(eager, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            run.step(1, 1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert run.step(1, 1).applied
    assert run["a"] == run["b"] == pytest.approx(0.7)


def test_after_an_error_in_the_update_the_run_refuses_until_it_is_loaded(eager, tmp_path):
    def fail():
        raise MemoryError

    run = sabotaged(eager, fail)
    run.amp.save(tmp_path / "good")
    with pytest.raises(MemoryError):
        run.step(1, 1)
    for refused in (lambda: run.step(1, 1), run.amp.flush, lambda: run.amp.save(tmp_path / "good")):
        with pytest.raises(AmpError, match="MemoryError.*amp.load"):
            refused()
    run.amp.load(tmp_path / "good")
    assert run.step(1, 1).applied
    assert run["a"] == run["b"] == pytest.approx(0.8)


def test_a_run_that_an_error_broke_is_exported_with_a_warning(eager):
    run = sabotaged(eager, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.step(1, 1)
    with pytest.warns(AmpWarning, match="half applied"):
        run.amp.export()


def test_an_error_in_the_editor_undoes_the_step(eager):
    run = eager.network(Policy("bfloat16"), edit_gradients=lambda gradients: gradients["missing"])
    before = run.amp.state_dict()
    with pytest.raises(KeyError):
        run.run(*batches(1)[0])
    assert_same_state(run.amp.state_dict(), before)
