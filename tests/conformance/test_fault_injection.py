"""Ctrl-C or an error at a seeded line of a step leaves the state from before it or after it."""

import contextlib
import gc
import linecache
import random
import signal
import sys
import threading

import numpy as np
import pytest

from ampbridge import AmpError, DynamicScale, Policy, optim
from ampbridge.conformance.harness import Harness, assert_same_state, batches
from support import THOROUGH

POLICY = Policy(
    "float16", level="O2", loss_scale=DynamicScale(256, growth_interval=1), accumulate=2, ema_decay=0.9
)
TRIALS = 400 if THOROUGH else 20


class Lines:
    """Counts the lines of ampbridge and its plugins that run in a block, and calls `strike` at one of them."""

    def __init__(self, target=None, strike=None):
        self.target, self.strike, self.places, self.in_update = target, strike, [], False

    def _trace(self, frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("ampbridge") or ".testing." in module or ".conformance." in module:
            return None
        if event == "line":
            self.places.append((module, frame.f_code.co_name, frame.f_lineno))
            if len(self.places) - 1 == self.target:
                self.strike()
        return self._trace

    def __enter__(self):
        self._before = sys.gettrace()
        sys.settrace(self._trace)
        return self

    def __exit__(self, *error):
        sys.settrace(self._before)


def interrupt():
    signal.raise_signal(signal.SIGINT)


def run_out_of_memory():
    raise MemoryError


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def is_same(a, b):
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)


def targets(places, update_start, seed):
    """Every line of the source is as likely as another, however often it runs.

    The lines from the update on get a quarter of the trials, since a backend that compiles it runs few of them.
    """
    rng, chosen = random.Random(seed), []
    for indices, trials in [
        (range(update_start), TRIALS * 3 // 4),
        (range(update_start, len(places)), TRIALS // 4),
    ]:
        by_place = {}
        for index in indices:
            by_place.setdefault(places[index], []).append(index)
        chosen += map(rng.choice, rng.sample(list(by_place.values()), min(trials, len(by_place))))
    locking = {place: index for index, place in enumerate(places) if is_locking(place)}
    return [*chosen, *locking.values()]


def is_locking(place):
    """The last run of such a line is the one that releases the lock."""
    line = linecache.getline(sys.modules[place[0]].__file__, place[2]).strip()
    return line.startswith("with ") and line.lower().endswith("_lock:")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("strike", [interrupt, run_out_of_memory])
@pytest.mark.parametrize(("loop", "kind"), [("step", "neutral"), ("step", "adamw"), ("parts", "neutral")])
def test_a_fault_at_any_line(ampbridge_eager_rig: Harness, loop, kind, strike):
    harness, kit, data = ampbridge_eager_rig, ampbridge_eager_rig.kit, batches(5)
    run = harness.network(POLICY, optim.AdamW(0.01) if kind == "neutral" else harness.native(kind, 0.01))
    amp, lines = run.amp, [Lines()]
    if loop == "parts" and not amp.model_state.backend.differentiates_values:
        pytest.skip("the framework has no amp.backward")

    def attempt(*batch):
        with kit.recording() if loop == "parts" else contextlib.nullcontext() as tape, lines[0]:
            if loop == "step":
                amp.step(run.loss_fn, *batch)
            else:
                with amp.autocast():
                    loss = run.loss_fn(*batch)
                amp.backward(loss, tape=tape)
                amp.update()
        return {}

    # A product in plain float32, which a patch or a mode that was left on would round.
    probe = kit.function(lambda a: {"product": kit.matmul(a, a)})
    unrounded = probe(np.float32([[1.0001]]))["product"]
    for batch in data[:3]:
        run.run(*batch)
    gc.collect()  # A run that an earlier test dropped would add lines to a step until it is collected.
    before = amp.state_dict()
    for _ in range(2):  # The second pass has no lines that run only once.
        amp.load_state_dict(before)
        lines[0] = Lines()
        kit.function(attempt)(*data[3])
    after, places = amp.state_dict(), lines[0].places
    following = run.run(*data[4])
    writing = [index for index, place in enumerate(places) if place[1] == "writing"]
    between_calls = range(0)
    if loop == "parts":  # From the end of the autocast block until `backward` has begun its work.
        calls = [(module.rpartition(".")[2], function) for module, function, _ in places]
        entry = calls.index(("mixed_precision", "backward"))
        between_calls = range(entry, calls.index(("loop", "guarded"), entry))

    outcomes = []
    for target in targets(places, writing[0], f"{loop} {kind} {strike.__name__}"):
        amp.load_state_dict(before)
        lines[0] = Lines(target, strike)
        with pytest.raises(KeyboardInterrupt if strike is interrupt else MemoryError):  # noqa: PT012
            kit.function(attempt)(*data[3])
            pytest.fail(f"the fault at {lines[0].places[target : target + 1]} was swallowed")
        where = f"after a fault at {lines[0].places[target]}"
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler, where
        np.testing.assert_array_equal(probe(np.float32([[1.0001]]))["product"], unrounded, where, strict=True)
        if amp.awaits_update:  # It struck between two calls, so the loop can finish its micro-batch.
            amp.update()
        elif target in between_calls:  # A forward pass that nothing follows is an evaluation.
            assert_same_state(amp.state_dict(), before, ignoring=("buffer/",))
            continue
        try:
            state = amp.state_dict()
        except AmpError:
            assert strike is run_out_of_memory, where
            assert writing[0] <= target <= writing[-1], where
            outcomes.append("refused")
            continue
        outcomes.append("after" if is_same(state, after) else "before")
        if outcomes[-1] == "before":
            assert is_same(state, before), where
            run.run(*data[3])
            assert_same_state(amp.state_dict(), after)
        assert run.run(*data[4]) == following, where
    assert len(set(outcomes)) > 1
    amp.load_state_dict(before)
    reports = []
    other = threading.Thread(target=lambda: reports.append(run.run(*data[3])), daemon=True)
    other.start()
    other.join(60)
    assert reports, "another thread cannot step, so a fault has left a lock held"
