"""The facts that a run gives to trainers. The conformance tests cover its training, on every backend."""

import gc
import weakref

from ampbridge import MixedPrecision, Policy, optim


def test_a_trainer_can_follow_a_run_from_outside(harness):
    run = harness.dictated(Policy("float16", accumulate=3, loss_scale=1), optim.SGD(0.5))
    amp, kit = run.amp, harness.kit
    assert (amp.framework, amp.models, amp.is_first) == ("tiny", (run.model,), True)
    assert amp.optimizer_settings == (repr(optim.SGD(0.5)),)
    run.step(1)
    assert (amp.accumulated, amp.awaits_update) == (1, False)
    with amp.autocast():
        loss = kit.total(kit.weight(run.model, "w"), kit.weight(run.model, "w"))
    amp.backward(loss)
    assert (amp.accumulated, amp.awaits_update) == (1, True)
    amp.update()
    assert (amp.accumulated, amp.awaits_update) == (2, False)
    amp.flush()
    assert (amp.accumulated, amp.is_running) == (0, True)
    amp.export()
    assert not amp.is_running


def test_a_run_is_listed_until_it_is_exported_or_dropped(harness):
    exported, dropped = (harness.dictated(Policy("float16")).amp for _ in range(2))
    assert {exported, dropped} <= set(MixedPrecision.running())
    exported.export()
    assert exported not in MixedPrecision.running()
    dropped = weakref.ref(dropped)
    gc.collect()
    assert dropped() is None
