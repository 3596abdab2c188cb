"""Updates without master weights, bfloat16 moments and FP8. A backend runs those that it declares."""

import ml_dtypes
import numpy as np
import pytest
from pytest import approx

from ampbridge import AmpWarning, CheckpointError, MixedPrecision, Policy, SettingError, optim
from ampbridge.backend.discovery import plugins
from ampbridge.conformance.harness import Dictated, Session, assert_same_state, batches, floats
from ampbridge.equivalence import low_precision
from ampbridge.equivalence.runs import reference_run, train
from ampbridge.equivalence.verdicts import compare_runs
from ampbridge.equivalence.workloads import VARIANTS, Case

ROUNDINGS, RECIPES = VARIANTS[:2], VARIANTS[2:]


def without_masters(rounding, dtype="bfloat16", **settings):
    return Policy(dtype, level="O2", master_weights=False, rounding=rounding, **settings)


def nearest(x, dtype=ml_dtypes.bfloat16):
    return floats(x).astype(dtype).astype(np.float32)


def test_a_feature_works_or_is_refused_by_name_as_the_backend_declares(eager):
    features = plugins().frameworks[eager.dictated(Policy("bfloat16")).amp.framework].features
    runs = {rounding: (without_masters(rounding), None) for rounding in ROUNDINGS}
    runs |= {
        "fp8": (Policy("bfloat16", fp8="mx"), None),
        "moments": (Policy("bfloat16"), optim.Adam(moments="bfloat16")),
    }
    for feature, settings in runs.items():
        if feature in features:
            assert eager.dictated(*settings).step(1).applied
        else:
            with pytest.raises(SettingError, match=f"does not support .*{feature}"):
                eager.dictated(*settings)


@pytest.mark.parametrize(
    ("workload", "dtype", "variant"),
    [*(("mlp", "float16", variant) for variant in VARIANTS), ("linear", "bfloat16", "stochastic")],
)
def test_each_variant_has_the_bits_of_the_reference(ampbridge_mode, workload, dtype, variant):
    case = Case(workload, dtype, "O2", "exact", 4, variant)
    run = train(*ampbridge_mode, case)
    assert [verdict.fault for verdict in compare_runs([run, reference_run(case)])] == [None] * 3


# Without masters


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_small_updates_and_weight_decay_add_up_without_bias(harness, rounding):
    optimizers = [optim.SGD(2**-12, params="pushed"), optim.AdamW(2**-12, weight_decay=1, params="decayed")]
    run = harness.dictated(
        without_masters(rounding), optimizers, dict.fromkeys(("pushed", "decayed"), np.ones(4096))
    )
    for _ in range(16):
        run.step(np.ones(4096), np.zeros(4096))
    for name in ("pushed", "decayed"):
        values = run.amp.master_weights()[name]
        np.testing.assert_array_equal(values, nearest(values))
        assert values.mean() == approx(
            1 - 2**-8, abs=3e-4
        )  # Five standard deviations of stochastic rounding.
    assert (run["pushed"] != run["decayed"]) == (rounding == "stochastic")


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_run_without_masters_skips_and_resumes_bit_for_bit(harness, rounding, tmp_path):
    policy = without_masters(rounding, "float16", loss_scale=256, accumulate=2, clip_norm=1, ema_decay=0.5)
    unbroken, resumed = (
        harness.network(policy, optim.AdamW(1e-4, moments="bfloat16"), seed=s) for s in (0, 1)
    )
    data = batches(8, overflows=[2])
    for batch in data[:2]:
        unbroken.run(*batch)
    before = unbroken.amp.state_dict()
    assert [unbroken.run(*batch) for batch in data[2:4]][-1].skipped
    assert_same_state(unbroken.amp.state_dict(), before, ignoring=("counter/",))
    assert any(before[key].any() for key in before if key.startswith("compensation/")) == (
        rounding == "kahan"
    )
    unbroken.run(*data[4])
    unbroken.amp.save(tmp_path / "run")
    resumed.amp.load(tmp_path / "run")
    assert [resumed.run(*batch) for batch in data[5:]] == [unbroken.run(*batch) for batch in data[5:]]
    assert_same_state(resumed.amp.state_dict(), unbroken.amp.state_dict())


def test_a_kahan_run_resumes_after_a_layer_moves_into_float32_and_back(eager):
    half, denied = (
        eager.network(without_masters("kahan", **lists), optim.SGD(1e-4))
        for lists in ({}, {"deny_layers": "first"})
    )
    half.run(*batches(1)[0])
    saved = half.amp.state_dict()
    owed = {key.partition("/")[2]: saved[key] for key in saved if key.startswith("compensation/first")}
    assert all(value.any() for value in owed.values())
    denied.amp.load_state_dict(saved)
    whole = denied.amp.state_dict()
    half.run(*batches(1)[0])
    half.amp.load_state_dict(whole)
    back = half.amp.state_dict()
    for name in owed:
        expected = saved[f"weight/{name}"] + owed[name]
        np.testing.assert_array_equal(whole[f"weight/{name}"], expected)
        np.testing.assert_array_equal(back[f"weight/{name}"], nearest(expected))
        np.testing.assert_array_equal(back[f"compensation/{name}"], nearest(expected - nearest(expected)))
    assert all(run.run(*batches(1)[0]).applied for run in (half, denied))
    del saved[f"compensation/{min(owed)}"]
    with pytest.raises(CheckpointError, match="lacks the compensation"):
        half.amp.load_state_dict(saved)


def test_the_seed_keys_the_draws_and_other_weights_do_not(eager):
    def trained(seed, *used):
        run = eager.dictated(
            without_masters("stochastic", seed=seed), optim.SGD(2**-9), dict.fromkeys("vw", np.ones(64))
        )
        Dictated(eager.kit, run.model, run.amp, used, None).step(*[np.ones(64)] * len(used))
        return run["w"]

    assert trained(None, "v", "w") == trained(None, "w")
    if eager.dictated(Policy("bfloat16")).amp.model_state.backend.seeds_dropout:
        assert trained(0, "w") == trained(None, "w") != trained(1, "w")


def test_stochastic_rounding_makes_no_overflow_finite(eager):
    run = eager.dictated(without_masters("stochastic"), optim.SGD(1e38), {"w": np.zeros(64)})
    run.step(np.repeat([4, -4], 32))
    assert run["w"] == [-np.inf] * 32 + [np.inf] * 32


@pytest.mark.parametrize("master_weights", [True, False])
def test_a_bfloat16_second_moment_decays(harness, master_weights):
    policy = Policy("bfloat16", level="O2", master_weights=master_weights)
    run = harness.dictated(policy, optim.Adam(0, moments="bfloat16"), {"w": np.ones(4096)})
    for gradient in [32] + [0] * 20:
        run.step(np.full(4096, gradient))
    moments = {slot: run.amp.state_dict()[f"optimizer0/{slot}/w"] for slot in "mv"}
    assert all(np.array_equal(values, nearest(values)) for values in moments.values())
    assert moments["v"].mean() == approx(1.024 * 0.999**20, rel=1e-3)
    assert moments["m"].mean() == approx(3.2 * 0.9**20, rel=2e-2)


def test_a_value_that_is_written_inherits_no_compensation(eager):
    run = eager.dictated(without_masters("kahan"), optim.SGD(2**-10), {"w": np.ones(2)})
    run.step(np.ones(2))
    run.amp.model_state.write({"w": floats([0, 1])})
    assert run.amp.state_dict()["compensation/w"].tolist() == [0, -(2**-10)]


def test_what_cannot_serve_a_rounding_is_refused(eager):
    state = eager.dictated(without_masters("kahan")).amp.state_dict()
    with pytest.raises(CheckpointError, match="rounding='kahan'"):
        eager.dictated(without_masters("nearest")).amp.load_state_dict(state)
    with pytest.raises(SettingError, match="rounding='kahan'.*ampbridge.optim"):
        eager.dictated(without_masters("kahan"), eager.native("adamw"))


# FP8


def operands():
    """Rows and columns of many sizes, and no axis that 32 divides."""
    rng = np.random.default_rng(0)
    shapes = (40, 70), (70, 36), (40, 36)
    return [
        nearest(rng.normal(size=(n, m)) * 4 ** rng.normal(size=(n, 1)) * 4 ** rng.normal(size=m))
        for n, m in shapes
    ]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_three_products_are_quantized(harness, recipe):
    kit, (x, w, slope) = harness.kit, operands()
    model = kit.weights({"shift": np.zeros_like(x), "w": w})
    amp = MixedPrecision(model, optim.SGD(1), Policy("bfloat16", fp8=recipe))

    def loss_fn(x, slope):
        y = kit.matmul(x + kit.weight(model, "shift"), kit.weight(model, "w"))
        return kit.total(y, slope), {"y": y}

    def product(a, b, gradient=None):
        left = low_precision.quantized(a, 1, recipe, is_gradient=gradient == 0)
        return left @ low_precision.quantized(b, 0, recipe, is_gradient=gradient == 1)

    found = [
        Session(kit, model, amp, loss_fn).run(x, slope).y,
        -amp.master_weights()["shift"],
        w - amp.master_weights()["w"],
    ]
    expected = [product(x, w), product(slope, w.T, 0), product(x.T, slope, 1)]
    for ours, theirs, plain in zip(found, expected, [x @ w, slope @ w.T, x.T @ slope], strict=True):
        assert (
            np.linalg.norm(ours - theirs) < np.linalg.norm(theirs) * 2**-8 < np.linalg.norm(ours - plain) / 3
        )


@pytest.mark.filterwarnings("ignore:A step was skipped")
@pytest.mark.parametrize("recipe", RECIPES)
def test_saturation_hides_no_overflow(harness, recipe):
    run = harness.product(Policy("float16", loss_scale=1024, fp8=recipe), np.ones((2, 2)))
    assert run.run([[1, 1], [0, 0]], [[1, 1], [1, 100]]).overflowed == ("w",)
    assert run.run([[1, np.nan]] * 2, np.ones((2, 2))).forward_fault
    assert run.run([[1, 1e6]] * 2, np.ones((2, 2))).forward_fault
    assert run.run(np.zeros((2, 2)), np.zeros((2, 2))).applied
    assert run["w"] == [[1, 1], [1, 1]]


def test_the_lists_choose_the_layers_and_set_up_says_which(eager):
    def first_step(**settings):
        run = eager.network(Policy("bfloat16", arithmetic="exact", **settings))
        return run.run(*batches(1)[0]), run.amp.fp8_layers()

    (whole, listed), (partly, rows) = first_step(fp8="rowwise"), first_step(fp8="rowwise", half_layers="head")
    assert len({whole.loss, partly.loss, first_step()[0].loss}) == 3
    with pytest.warns(AmpWarning, match="no linear layer"):
        assert first_step(fp8="rowwise", half_layers="*")[0] == first_step()[0]
    with pytest.warns(AmpWarning, match="no linear layer"):
        listed_twice = first_step(fp8="mx", deny_layers="first", half_layers="head")[0]
    assert listed_twice == first_step(deny_layers="first")[0]
    assert [(row.layer, row.is_fp8) for row in listed] == [("first", True), ("norm", False), ("head", True)]
    assert str(rows).splitlines()[1:] == ["norm   -    a normalisation layer", "head   -    in half_layers"]


def test_a_layer_that_stays_out_is_still_allowed_with_the_layers_around_it(eager):
    def first_step(**settings):
        policy = Policy("bfloat16", arithmetic="exact", fp8="rowwise", half_layers="head", **settings)
        return eager.network(policy).run(*batches(1)[0])

    assert first_step(deny_ops="linear", allow_layers=[""]) == first_step()


def test_a_product_of_two_activations_stays_in_half(eager):
    kit, (x, w, slope), losses = eager.kit, operands(), []
    for policy in (Policy("bfloat16"), Policy("bfloat16", fp8="mx")):
        model = kit.weights({"shift": np.zeros_like(x)})

        def loss_fn(x, w, slope, model=model):
            return kit.total(kit.matmul(x + kit.weight(model, "shift"), w), slope)

        losses.append(
            Session(kit, model, MixedPrecision(model, optim.SGD(), policy), loss_fn).run(x, w, slope).loss
        )
    assert losses[0] == losses[1]
