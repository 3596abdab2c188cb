"""Hypothesis draws what a user might do during a run, and a plain loop in NumPy says what must come of it."""

import copy
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge.conformance.harness import Dictated, floats
from ampbridge.conformance.reference import PlainAdamW, assert_close
from support import THOROUGH

NAMES = st.sampled_from(["a", "b", "c"])
VALUES = st.lists(st.integers(-2000, 2000).map(lambda n: n / 1000), min_size=1, max_size=3)
SLOPES = st.sampled_from([-2, -0.5, 0.25, 1, 3])  # Half precision holds these exactly.


class PlainLoop:
    """Gradient accumulation, skipping and a loss scale around the reference optimizer."""

    def __init__(self, weights, accumulate):
        self.optimizer, self.accumulate = PlainAdamW(), accumulate
        for name, value in weights.items():
            self.optimizer.put(name, value)
        self.sums, self.held, self.spoiled, self.scale, self.good, self.updates = {}, 0, False, 64, 0, 0

    def step(self, gradients, overflow):
        for name, gradient in gradients.items():
            self.sums[name] = self.sums.get(name, 0) + gradient
        self.held, self.spoiled = self.held + 1, self.spoiled or overflow
        if self.held == self.accumulate:
            self.flush()

    def flush(self):
        if self.spoiled:
            self.scale, self.good = max(self.scale / 2, 8), 0
        elif self.held:
            means = {name: total / self.held for name, total in self.sums.items()}
            self.optimizer.update(means, 1 - self.updates / 100)
            self.updates, self.good = self.updates + 1, (self.good + 1) % 3
            self.scale = self.scale if self.good else min(self.scale * 2, 1024)
        self.sums, self.held, self.spoiled = {}, 0, False


class User(RuleBasedStateMachine):
    def __init__(self, kit):
        super().__init__()
        self.kit, self.run, self.frozen, self.trained = kit, None, {"b"}, set()

    @initialize(
        dtype=st.sampled_from(["float16", "bfloat16"]),
        level=st.sampled_from(["O1", "O2"]),
        arithmetic=st.sampled_from(["native", "exact"]),
        accumulate=st.integers(1, 3),
    )
    def set_up(self, dtype, **settings):
        scale = DynamicScale(64, growth_interval=3, min_scale=8, max_scale=1024)
        self.policy = Policy(dtype, loss_scale=scale, ema_decay=0.5, **settings)
        weights = {"a": floats([1.001, -0.5]), "b": floats([0.3])}
        self.model = self.kit.weights({**weights, "trap": np.zeros((), np.float32)}, self.frozen)
        self.start(weights)

    def start(self, weights):
        self.plain = PlainLoop(weights, self.policy.accumulate)
        self.amp, self.trained = self.new_run(), weights.keys() - self.frozen

    def new_run(self):
        return MixedPrecision(
            self.model, optim.AdamW(0.1), self.policy, scheduler=optim.WarmupPolynomial(0, 100)
        )

    @property
    def weights(self):
        return self.plain.optimizer.weights

    def session(self):
        return Dictated(self.kit, self.model, self.amp, list(self.weights), None)

    def batch(self, slope, overflow=False):
        slopes = [floats(np.full(len(w), slope * (1 + i))) for i, w in enumerate(self.weights.values())]
        return [np.asarray(3e38 * overflow, np.float32), *slopes]

    @rule(slopes=st.lists(SLOPES, min_size=1, max_size=3), overflow=st.integers(0, 4), parts=st.booleans())
    def steps(self, slopes, overflow, parts):
        run, has_parts = self.session(), self.amp.model_state.backend.differentiates_values

        def in_parts(*batch):
            with self.kit.recording() as tape, self.amp.autocast():
                loss = run.loss_fn(*batch)
            self.amp.backward(loss, tape=tape)
            return self.amp.update()

        for index, slope in enumerate(slopes):
            batch = self.batch(slope, overflow == 4 and index == 0)
            report = (run.reporting(in_parts) if parts and has_parts else run.run)(*batch)
            gradients = {n: g for n, g in zip(self.weights, batch[1:], strict=True) if n not in self.frozen}
            self.plain.step(gradients, bool(batch[0]))
            assert report.scale == self.plain.scale

    @rule()
    def flush(self):
        self.session().flush()
        self.plain.flush()

    @rule(name=NAMES)
    def freeze_or_unfreeze(self, name):
        if name in self.weights:
            self.frozen ^= {name}
            self.kit.set_trainable(self.model, name, name not in self.frozen)
            if name not in self.trained:  # Its average starts from its value when it first trains.
                self.plain.optimizer.average.pop(name, None)
                self.trained.add(name)

    @rule(name=NAMES, values=VALUES)
    def write(self, name, values):
        if name in self.weights:
            value = floats(np.resize(values, len(self.weights[name])))
            self.kit.assign(self.model, name, value)
            self.weights[name] = value.astype(np.float64)

    @rule(name=NAMES, values=VALUES)
    def add_or_resize(self, name, values):
        self.kit.put(self.model, name, floats(values))
        self.plain.optimizer.put(name, floats(values))
        self.plain.sums.pop(name, None)
        self.frozen.discard(name)
        self.trained.add(name)

    @rule(frozen=st.booleans())
    def resume_in_a_new_run(self, frozen):
        state = self.amp.state_dict(frozen=frozen)
        values = {n: floats(w if n not in self.trained else w * 0) for n, w in self.weights.items()}
        self.model = self.kit.weights({**values, "trap": np.zeros((), np.float32)}, self.frozen)
        self.amp = self.new_run()
        self.amp.load_state_dict(state)

    @rule(slope=SLOPES)
    def step_and_go_back(self, slope):
        state, plain = self.amp.state_dict(), copy.deepcopy(self.plain)
        self.steps([slope], 0, False)
        self.amp.load_state_dict(state)
        self.plain = plain

    @rule()
    def deep_copy(self):
        twin = self.kit.copy(self.model)
        assert_close({name: self.kit.read(twin, name) for name in self.weights}, self.weights)
        self.kit.assign(twin, "a", floats(self.weights["a"] + 1))

    @rule(slope=SLOPES)
    def evaluate(self, slope):
        batch, loss_fn = self.batch(slope), self.session().loss_fn
        with self.amp.autocast():
            loss = self.kit.function(lambda *tensors: {"loss": loss_fn(*tensors)})(*batch)["loss"]
        terms = np.concatenate([w * g for w, g in zip(self.weights.values(), batch[1:], strict=True)])
        assert abs(loss - terms.sum()) <= 2**-7 * np.abs(terms).sum() + 1e-6

    @precondition(lambda self: self.plain.updates)
    @rule()
    def look_at_the_average(self):
        expected = self.weights | {n: a for n, a in self.plain.optimizer.average.items() if n in self.trained}
        with self.amp.averaged():
            assert_close({name: self.kit.read(self.model, name) for name in expected}, expected)

    @rule()
    def export_and_start_again(self):
        self.amp.export()
        self.start(dict(self.weights))

    @rule(slope=SLOPES, by_signal=st.booleans())
    def interrupt(self, slope, by_signal):
        loss_fn = self.session().loss_fn

        def interrupted(*batch):
            loss_fn(*batch)
            if by_signal:
                signal.raise_signal(signal.SIGINT)
            raise MemoryError

        with pytest.raises(KeyboardInterrupt if by_signal else MemoryError):
            self.kit.function(lambda *batch: self.amp.step(interrupted, *batch))(*self.batch(slope))

    @invariant()
    def the_model_holds_the_plain_loops_weights(self):
        assert_close({name: self.kit.read(self.model, name) for name in self.weights}, self.weights)
        assert_close(self.amp.master_weights(), self.weights)
        assert self.amp.accumulated == self.plain.held


def test_any_sequence_of_actions_trains_as_a_plain_loop_does(ampbridge_eager_rig, ampbridge_eager_mode):
    # TensorFlow traces its update anew after each change, which takes about a second.
    examples = (150 if THOROUGH else 15) // (5 if ampbridge_eager_mode[0] == "tensorflow" else 1)
    seeded = settings(
        max_examples=examples,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run_state_machine_as_test(lambda: User(ampbridge_eager_rig.kit), settings=seeded)
    finally:
        signal.signal(signal.SIGINT, handler)
