"""`amp.diagnose` on planted faults. The reference for a cure is a new run that takes a step under it."""

import functools
import random
import re
import tracemalloc

import numpy as np
import pytest

import ampbridge
from ampbridge import DynamicScale, MixedPrecision, Policy, optim
from ampbridge.conformance.harness import assert_same_state
from builders import BUILDERS

WIDTH = 16
STATIC = Policy("float16", loss_scale=128)
KINDS = {
    "O1": {},
    "O2": {"level": "O2"},
    "exact": {"level": "O2", "arithmetic": "exact"},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
kinds = pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.long] * bool(kind)) for kind in KINDS.values()], ids=KINDS
)


def array_of(tensor):
    return np.array(tensor.tolist() if hasattr(tensor, "tolist") else tensor)


class Bench:
    """Makes chains of layers, which are called l0, l1 and so on."""

    def __init__(self, backend):
        self.backend, self.b, self.rng = backend, BUILDERS[backend](), np.random.default_rng(0)
        self.b.seed(0)
        self.data = self.rng.normal(size=(32, WIDTH))
        self.x, self.calls = self.b.tensor(self.data), 0

    def dense(self, gain=1.0, bias=0.0):
        rotation = np.linalg.qr(self.rng.normal(size=(WIDTH, WIDTH)))[0]
        return self.b.dense((gain * rotation).astype(np.float32), np.full(WIDTH, bias, np.float32))

    def function(self, function):
        return self.b.layer(lambda own, x: function(x))

    def chain(self, *layers):
        def run(own, x):
            return functools.reduce(lambda h, i: getattr(own, f"l{i}")(h), range(len(layers)), x)

        return self.b.layer(run, **{f"l{i}": layer for i, layer in enumerate(layers)})

    def start(self, model, policy=STATIC, factor=1.0):
        self.model, self.factor = self.b.built(model, self.x), factor
        self.amp = MixedPrecision(model, optim.SGD(0), policy)
        return self.amp

    def loss(self, x):
        self.calls += 1
        return self.b.mean((self.model(x) - 1) ** 2) * self.factor

    def diagnose(self, *layers, policy=STATIC, factor=1.0):
        self.start(self.chain(*layers), policy, factor)
        self.calls = 0
        found = self.amp.diagnose(self.loss, self.x)
        assert found.passes == self.calls <= 20
        return found

    def gradients(self, policy):
        """Those of a new run, and whether its step was applied."""
        self.amp.export()
        self.amp = MixedPrecision(self.model, optim.SGD(0), policy, edit_gradients=(found := {}).update)
        is_applied = bool(self.amp.step(self.loss, self.x).applied)
        return is_applied, {name: array_of(g) for name, g in found.items()}

    def assert_cured(self, found):
        """The printed line makes the policy, and a new run under it has float32's gradients."""
        (line,) = [line for line in str(found).splitlines() if line.startswith("    Policy(")]
        assert eval(line, vars(ampbridge).copy()).scale_rule == found.policy.scale_rule
        assert eval(line, vars(ampbridge).copy()).casting == found.policy.casting
        (is_applied, ours), (_, true) = self.gradients(found.policy), self.gradients(Policy("float32"))
        gap = sum(np.square(ours[name] - true[name]).sum() for name in true)
        assert is_applied
        assert gap < 0.1**2 * sum(np.square(g).sum() for g in true.values())


@pytest.fixture
def bench(ampbridge_eager_mode):
    return Bench(ampbridge_eager_mode[0])


def policy(kind, dtype="float16", **settings):
    return Policy(dtype, **{"loss_scale": 128, **kind, **settings})


# Healthy


@kinds
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_healthy_batch_has_no_cause(bench, kind, dtype):
    b = bench.b
    layers = [bench.dense(), b.batch_norm(WIDTH), bench.function(b.relu), b.dropout(0.3), bench.dense()]
    found = bench.diagnose(*layers, b.norm(WIDTH), bench.dense(), policy=policy(kind, dtype))
    assert (found.cause, found.layer, found.policy) == (None, None, None)
    assert f"healthy in {dtype}" in str(found)


def test_the_headroom_is_what_a_step_can_bear(bench):
    found = bench.diagnose(bench.dense(), bench.dense(100), bench.dense(0.01))
    activations, gradients = map(float, re.findall(r"can grow (\S+) times", str(found)))
    hidden = bench.model.l1(bench.model.l0(bench.x))
    assert activations == pytest.approx(65504 / np.abs(array_of(hidden)).max(), rel=0.01)
    applied = [bench.gradients(Policy("float16", loss_scale=128 * gradients * f))[0] for f in (0.9, 1.1)]
    assert applied == [True, False]


def test_a_table_that_keras_indexes_with_floats_does_not_limit_the_headroom(bench):
    if bench.backend != "tensorflow":
        pytest.skip("Only Keras looks up by floats.")
    large = bench.b.keras.initializers.RandomNormal(stddev=1e5)
    bench.x = bench.b.tensor(np.arange(8))
    table = bench.b.layers.Embedding(8, WIDTH, embeddings_initializer=large)
    found = bench.diagnose(table, bench.b.norm(WIDTH), bench.dense())
    assert re.search(r"activations can grow \d{5} times \(least in 'l2'\)", str(found))


def test_dropout_inside_attention_is_not_taken_for_rounding_and_hides_none(bench):
    bench.x = bench.b.tensor(bench.data.reshape(4, 8, WIDTH))
    assert bench.diagnose(bench.dense(), bench.b.attention(WIDTH, 0.5), bench.dense()).cause is None
    found = bench.diagnose(bench.b.attention(WIDTH, 0.5), bench.dense(bias=4000), bench.b.norm(WIDTH))
    assert (found.cause, found.layer) == ("rounding", "l1")
    assert (array_of(bench.model.l0(bench.x)) != array_of(bench.model.l0(bench.x))).any()


def test_a_dynamic_scale_that_soon_settles_is_healthy(bench):
    found = bench.diagnose(bench.dense(), bench.dense(), policy=Policy("float16"), factor=30)
    assert not bench.amp.step(bench.loss, bench.x).applied
    assert (found.cause, "backs off by itself" in str(found)) == (None, True)
    assert any(bool(bench.amp.step(bench.loss, bench.x).applied) for _ in range(10))


# Data


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_bad_data_is_named_with_its_position(bench, value):
    amp, data = bench.start(bench.chain(bench.dense(), bench.dense())), bench.data.copy()
    data[3, 5] = data[7, 0] = value
    bad = bench.b.tensor(data)
    cases = {
        "argument 1 (x) has": amp.diagnose(lambda good, x: bench.loss(x), bench.x, bad),
        "argument 'x' has": amp.diagnose(bench.loss, x=bad),
        "argument 0 (d)['pixels'][1] has": amp.diagnose(
            lambda d: bench.loss(d["pixels"][1]), {"pixels": [1, bad]}
        ),
        "argument 0 (a) has": amp.diagnose(lambda a: bench.loss(bench.b.tensor(a)), data),
    }
    for place, found in cases.items():
        assert (found.cause, found.layer, found.policy) == ("data", None, None)
        assert f"{place} {'NaN' if np.isnan(value) else value} at [3, 5], the first of 2" in str(found)


def test_a_mask_of_minus_infinity_is_not_bad_data(bench):
    b, mask = bench.b, bench.b.tensor(np.where(np.arange(WIDTH) < 3, -np.inf, 0))
    amp = bench.start(bench.chain(bench.dense(), bench.dense()))
    assert (
        amp.diagnose(lambda x, mask: b.mean(b.math.exp(bench.model(x) + mask)), bench.x, mask).cause is None
    )
    amp = bench.start(bench.chain(bench.dense(), bench.function(b.math.log), bench.dense()))
    found = amp.diagnose(lambda x, mask: b.mean(b.math.exp(bench.model(x) + mask)), bench.x, mask)
    assert (found.cause, found.layer) == ("model", "l1")


# The model


def test_a_fault_in_float32_is_the_models(bench):
    b, log, sqrt = bench.b, bench.b.math.log, bench.b.math.sqrt

    def between(own, x):
        return own.after(log(own.before(x)))

    def branches(own, x):
        return own.first(x) + own.second(x)

    at_zero = bench.function(lambda x: sqrt(x - x))
    cases = [
        ("l1", "value", bench.function(log)),
        ("l1", "value", bench.function(lambda x: log(b.relu(x)))),
        ("l1", "value", b.layer(between, before=bench.dense(), after=bench.dense())),
        ("l1", "value", bench.dense(bias=np.nan)),
        ("l1", "gradient", bench.function(lambda x: x + sqrt(x - x))),
        ("l1.first", "gradient", b.layer(branches, first=at_zero, second=bench.dense())),
    ]
    for name, what, layer in cases:
        found = bench.diagnose(bench.dense(), layer, bench.dense(), bench.dense())
        assert (found.cause, found.layer, found.policy) == ("model", name, None)
        assert f"first {what}" in str(found)
        assert "Precision is not the cause" in str(found)
    amp = bench.start(bench.chain(bench.dense()))
    assert amp.diagnose(lambda x: b.mean(log(bench.model(x))), bench.x).layer == "(loss)"


# Overflow


def large_inside(bench):
    """Two layers with values of 100,000 between them."""
    return [bench.dense(300), bench.dense(300), bench.dense(1 / 300), bench.dense(1 / 300)]


@every_kind
def test_a_forward_overflow_is_cured_by_the_fewest_layers(bench, kind):
    found = bench.diagnose(bench.dense(), *large_inside(bench), bench.dense(), policy=policy(kind))
    assert (found.cause, found.layer, found.policy.deny_layers) == ("overflow", "l2", ("l2", "l3"))
    bench.assert_cured(found)


def test_a_layer_that_is_used_twice_is_listed_where_it_first_fails(bench):
    twice = bench.function(abs)
    model = bench.b.layer(
        lambda own, x: own.twice(own.large(own.twice(x))), twice=twice, large=bench.dense(1e5)
    )
    found = bench.start(model).diagnose(bench.loss, bench.x)
    assert [row.layer for row in found.layers] == ["large", "twice", "", "(loss)"]


def test_a_layer_near_the_limit_is_named_and_under_dropout_denied(bench):
    def layers():
        return [*large_inside(bench), bench.dense(100), bench.dense(100), bench.dense(1e-4)]

    found = bench.diagnose(bench.function(abs), *layers())
    assert found.policy.deny_layers == ("l2", "l3")
    assert "Other batches may overflow in 'l6', 'l7'," in str(found)
    found = bench.diagnose(bench.b.dropout(0.1), *layers())
    assert found.policy.deny_layers == ("l2", "l3", "l6", "l7")


def test_an_overflow_in_a_layers_own_code_is_that_layers(bench):
    def scores(own, x):
        query, key = own.query(x), own.key(x)
        return own.out((query[:, None, :] @ key[:, :, None])[:, 0] * 1e-6 + x)

    attention = bench.b.layer(scores, query=bench.dense(300), key=bench.dense(300), out=bench.dense())
    found = bench.diagnose(bench.dense(), attention, bench.dense())
    assert (found.cause, found.layer, found.policy.deny_layers) == ("overflow", "l1", ("l1",))
    bench.assert_cured(found)


def test_an_overflow_that_a_norm_turns_into_zero_is_not_rounding(bench):
    norm = bench.function(lambda x: x * (x[:, None, :] @ x[:, :, None])[:, 0] ** -0.5)
    found = bench.diagnose(bench.dense(1000), norm, bench.dense())
    assert (found.cause, found.layer, found.policy.deny_layers) == ("overflow", "l1", ("l1",))
    assert "so no step is skipped" in str(found)
    assert bench.amp.step(bench.loss, bench.x).applied
    bench.assert_cured(found)


@pytest.mark.long
def test_norms_that_were_denied_on_a_guess_are_pruned(bench):
    def block(gain):
        norm = bench.function(lambda x: x * (x[:, None, :] @ x[:, :, None])[:, 0] ** -0.5)
        return bench.b.layer(lambda own, x: x + own.norm(own.inner(x)), inner=bench.dense(gain), norm=norm)

    found = bench.diagnose(*[block(1000 if i < 9 or i == 14 else 1) for i in range(18)])
    assert list(found.policy.deny_layers) == [f"l{i}.norm" for i in (*range(9), 14)]
    bench.assert_cured(found)


def test_a_weight_that_does_not_fit_is_named(bench):
    bench.x = bench.b.tensor(bench.data * 1e-6)
    found = bench.diagnose(bench.dense(1e6), bench.dense())
    assert (found.cause, found.layer) == ("overflow", "l0")
    assert re.search(r"The weight 'l0\.\w+' itself reaches \S+e\+05", str(found))


def test_a_fault_that_the_cure_leaves_is_named(bench):
    found = bench.diagnose(*large_inside(bench), bench.dense(bias=4000), bench.b.norm(WIDTH), bench.dense())
    assert (found.cause, found.layer) == ("overflow", "l1")
    assert "A second fault remains under that policy: the result of 'l5'" in str(found)
    bench.amp.export()
    second = bench.start(bench.model, found.policy).diagnose(bench.loss, bench.x)
    assert (second.cause, second.policy.deny_layers) == ("rounding", ("l1", "l2", "l4"))
    assert "second fault" not in str(second)


@kinds
def test_a_backward_overflow_is_cured_by_a_lower_scale(bench, kind):
    found = bench.diagnose(bench.dense(), bench.dense(), policy=policy(kind, loss_scale=2**26))
    assert (found.cause, found.layer, found.policy.deny_layers) == ("overflow", "l1", ())
    assert 2**14 < found.policy.scale_rule.value < 2**26
    bench.assert_cured(found)


def test_a_dynamic_scale_that_starts_far_too_high_is_an_overflow(bench):
    found = bench.diagnose(bench.dense(), policy=Policy("float16", loss_scale=DynamicScale(2**30, 4)))
    assert (found.cause, found.layer, found.policy.scale_rule.growth_factor) == ("overflow", "l0", 4)
    bench.assert_cured(found)


def test_gradients_that_no_one_scale_fits_are_cured_by_bfloat16(bench):
    two_heads = bench.b.layer(
        lambda own, x: own.a(x) + own.b(x) * 2.0**-14 * 2.0**-14 * 2.0**-14, a=bench.dense(), b=bench.dense()
    )
    found = bench.diagnose(bench.dense(), two_heads, policy=Policy("float16", loss_scale=2**16), factor=2**10)
    assert (found.cause, found.policy.dtype) == ("overflow", "bfloat16")
    bench.assert_cured(found)


@pytest.mark.parametrize("every", [pytest.param(8, marks=pytest.mark.long), 100])
def test_200_layers_with_many_overflows_take_few_passes(bench, every):
    layers = [bench.dense() for _ in range(200)]
    for start in range(2, 196, every):
        layers[start : start + 4] = large_inside(bench)
    found = bench.diagnose(*layers)
    expected = [f"l{start + offset}" for start in range(2, 196, every) for offset in (1, 2)]
    assert (found.layer, list(found.policy.deny_layers)) == ("l3", expected)
    assert found.passes <= 4
    bench.assert_cured(found)


@pytest.mark.long
def test_overflows_that_float32_does_not_show_are_all_found_in_20_passes(bench):
    def scores(own, x):
        h = own.inner(x)
        return x + (h[:, None, :] @ h[:, :, None])[:, 0] * 1e-9

    found = bench.diagnose(
        *[bench.b.layer(scores, inner=bench.dense(300)) for _ in range(100)], bench.dense()
    )
    assert (found.cause, found.layer, len(found.policy.deny_layers)) == ("overflow", "l0", 100)
    bench.assert_cured(found)


# Underflow and rounding


@kinds
def test_underflow_is_cured_by_a_higher_scale(bench, kind):
    found = bench.diagnose(bench.dense(), bench.dense(), policy=policy(kind, loss_scale=1), factor=1e-7)
    assert (found.cause, found.layer, found.policy.dtype) == ("underflow", "l1", "float16")
    bench.assert_cured(found)


@kinds
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_small_signal_on_a_large_offset_is_rounding(bench, kind, dtype):
    offset = 4000 if dtype == "float16" else 500
    layers = [
        bench.dense(),
        bench.b.dropout(0.2),
        bench.dense(bias=offset),
        bench.b.norm(WIDTH),
        bench.dense(),
    ]
    found = bench.diagnose(*layers, policy=policy(kind, dtype))
    assert (found.cause, found.layer, found.policy.deny_layers) == ("rounding", "l2", ("l2",))
    bench.amp.export()
    assert MixedPrecision(bench.model, optim.SGD(0), found.policy).diagnose(bench.loss, bench.x).cause is None


def test_a_layer_that_cancels_its_own_operands_is_rounding(bench):
    kernel = (np.eye(WIDTH) - np.roll(np.eye(WIDTH), 1, 0)).astype(np.float32)
    bench.x = bench.b.tensor(bench.data + 500)
    differences = bench.b.dense(kernel, np.zeros(WIDTH, np.float32))
    found = bench.diagnose(differences, bench.dense(), policy=Policy("bfloat16"))
    assert (found.cause, found.layer, found.policy.deny_layers) == ("rounding", "l0", ("l0",))
    bench.assert_cured(found)


# It changes nothing


def run_with(bench, diagnose):
    """Train with every kind of state in motion. Return the state, and what each generator gives next."""
    b = bench.b
    random.seed(0), np.random.seed(0), b.seed(0), b.random()
    layers = [bench.dense(), b.batch_norm(WIDTH), b.dropout(0.5), *large_inside(bench)]
    model = b.built(bench.chain(*layers), bench.x)
    amp = MixedPrecision(
        model,
        optim.AdamW(0.01),
        Policy(
            "float16",
            level="O2",
            accumulate=2,
            ema_decay=0.9,
            deny_layers=["l4", "l5"],
            loss_scale=DynamicScale(4, growth_interval=1),
        ),
    )

    def loss_fn(x, factor=1.0):
        noise = random.random() + np.random.rand() + b.random()
        return b.mean((model(x) + noise) ** 2) * factor

    for _ in range(3):
        amp.step(loss_fn, bench.x)
        diagnose(amp, loss_fn)
    amp.step(loss_fn, bench.x)
    return amp.state_dict(), [random.random(), np.random.rand(), float(b.random())]


def test_a_run_goes_on_as_if_it_had_not_been_diagnosed(bench):
    endings = [None, ValueError, KeyboardInterrupt]

    def diagnose(amp, loss_fn):
        calls, ending = [], endings.pop()

        def failing(x):
            calls.append(loss := loss_fn(x, 1e9))
            if ending and len(calls) == 2:
                raise ending
            return loss

        if ending is None:
            assert amp.diagnose(failing, bench.x).cause == "overflow"
        else:
            with pytest.raises(ending):
                amp.diagnose(failing, bench.x)

    state, draws = run_with(Bench(bench.backend), lambda *_: None)
    diagnosed, later_draws = run_with(Bench(bench.backend), diagnose)
    assert_same_state(diagnosed, state)
    assert later_draws == draws


def test_a_mode_that_the_loss_function_switches_is_put_back(bench):
    if bench.backend == "tensorflow":
        pytest.skip("Keras layers keep no mode.")
    amp = bench.start(bench.chain(bench.dense(), bench.b.dropout(0.5), bench.b.batch_norm(WIDTH)))
    bench.model.l2.eval()

    def interrupted(x):
        bench.model.eval()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        amp.diagnose(interrupted, bench.x)
    if bench.backend == "jax":
        assert (bench.model.l1.deterministic, bench.model.l2.use_running_average) == (False, True)
    else:
        assert [part.training for part in (bench.model, bench.model.l1, bench.model.l2)] == [
            True,
            True,
            False,
        ]


def test_an_error_that_follows_a_nan_is_part_of_the_diagnosis(bench):
    amp = bench.start(bench.chain(*large_inside(bench)))

    def checked(x):
        if not (loss := bench.loss(x)) < np.inf:
            raise ValueError("the matcher met a NaN")
        return loss

    found = amp.diagnose(checked, bench.x)
    assert (found.cause, found.layer, found.policy.deny_layers) == ("overflow", "l1", ("l1", "l2"))


def test_it_keeps_no_activations(bench):
    bench.x = bench.b.tensor(bench.rng.normal(size=(2**14, WIDTH)))
    amp, one_layer = bench.start(bench.chain(*[bench.dense() for _ in range(20)])), 4 * 2**14 * WIDTH
    amp.diagnose(bench.loss, bench.b.tensor(bench.data))
    tracemalloc.start()
    try:
        amp.diagnose(bench.loss, bench.x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 * one_layer
