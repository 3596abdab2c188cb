"""Master weights, working copies and rounding."""

import ml_dtypes
import numpy as np
import pytest
from pytest import approx

from ampbridge import AmpError, MixedPrecision, Policy, SettingError, TrainingAborted, optim, presets
from ampbridge.conformance.harness import Session, batches

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def nearest(value, dtype):
    return float(np.float32(value).astype(HALVES[dtype]))


def test_small_updates_add_up_in_the_master(harness):
    run = harness.dictated(Policy("bfloat16", level="O2"), optim.SGD(0.001), {"w": 1.001})
    assert run["w"] == float(np.float32(1.001))
    for _ in range(100):
        run.step(1)
    master = run["w"]
    assert master == approx(0.901, abs=1e-5)
    assert run.step(1).loss == nearest(master, "bfloat16")


@pytest.mark.parametrize("native", [False, True], ids=["neutral", "native"])
def test_without_masters_small_updates_are_lost(harness, native):
    policy = Policy("bfloat16", level="O2", master_weights=False)
    run = harness.dictated(policy, harness.native("sgd", 0.001) if native else optim.SGD(0.001), {"w": 1.001})
    for _ in range(10):
        run.step(1)
    assert run["w"] == 1
    run.step(100)
    assert run["w"] == nearest(0.9, "bfloat16")


@pytest.mark.parametrize("native", [False, True], ids=["neutral", "native"])
def test_adams_epsilon_survives_float16(harness, native):
    run = harness.dictated(
        Policy("float16", level="O2"), harness.native("adamw") if native else optim.AdamW(0.1)
    )
    assert run.step(0).applied
    assert run["w"] == approx(0.999)


def test_a_master_beyond_the_half_range_is_reported_by_name(harness):
    run = harness.dictated(
        Policy("float16", level="O2", loss_scale=1), optim.SGD(1), {"fine": 1, "big": 60000}
    )

    def grow():
        run.step(0, -10000)
        run.amp.check()

    with pytest.raises(TrainingAborted, match="'big'"):
        grow()
    assert run["big"] == 70000


@pytest.mark.parametrize("native", [False, True], ids=["neutral", "native"])
def test_a_value_written_into_the_model_is_trained_on(harness, native):
    optimizer = harness.native("sgd") if native else None
    run = harness.dictated(Policy("bfloat16", level="O2"), optimizer, {"w": 1, "other": 1.001})
    run.step(0, 0)
    harness.kit.assign(run.model, "w", np.array([5], np.float32))
    assert run["w"] == 5
    run.step(1, 1)
    assert (run["w"], run["other"]) == approx((4.9, 0.901))


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
@pytest.mark.parametrize("dtype", HALVES)
def test_products_really_round_and_overflow(harness, dtype, arithmetic):
    run = harness.product(Policy(dtype, loss_scale=1, arithmetic=arithmetic), 1.2345, optim.SGD(0))
    x, w, slope = (nearest(value, dtype) for value in (3.4567, 1.2345, 0.7891))
    report = run.run([[3.4567]], [[0.7891]])
    assert report.loss == approx(nearest(x * w, dtype) * 0.7891, rel=3e-7)
    assert report.grad_norm == nearest(x * slope, dtype)
    assert run.run([[60000]], [[1]]).forward_fault == (dtype == "float16")
    assert run.run([[300]], [[300]]).skipped == (dtype == "float16")
    assert run.run([[1e-25]], [[1]]).loss == nearest(nearest(1e-25, dtype) * w, dtype)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_product_accumulates_in_float32(harness, dtype):
    run = harness.product(Policy(dtype, level="O2", loss_scale=1), np.ones((4096, 1)))
    assert run.run(np.ones((1, 4096)), [[1]]).loss == 4096


def test_normalisation_stays_float32_and_every_weight_is_listed(eager):
    run = eager.network(Policy("bfloat16", level="O2", master_weights=False))
    for batch in batches(3):
        run.run(*batch)
    masters = run.amp.master_weights()
    assert [name.partition(".")[0] for name in masters] == ["first"] * 2 + ["norm"] * 2 + ["head"] * 2
    for name, array in masters.items():
        assert array.dtype == np.float32
        assert np.array_equal(array, array.astype(ml_dtypes.bfloat16).astype("f")) != name.startswith("norm")


@pytest.mark.parametrize(
    "settings",
    [{"deny_ops": "linear"}, {"deny_layers": ["first", "h*"], "level": "O2", "arithmetic": "exact"}],
    ids=["by kind", "by layer"],
)
def test_denied_work_runs_in_float32(harness, settings):
    (batch,) = batches(1)
    denied, plain = (
        harness.network(p).run(*batch) for p in (Policy("bfloat16", **settings), Policy("float32"))
    )
    assert (denied.loss, denied.grad_norm) == approx((plain.loss, plain.grad_norm), rel=2e-5)


def test_each_list_changes_the_result(eager):
    (batch,) = batches(1)
    lists = [{}, {"deny_layers": "head"}, {"deny_layers": "first"}, {"deny_ops": "linear"}]
    lists += [{"deny_ops": "linear", "allow_layers": "norm"}]
    losses = [eager.network(Policy("bfloat16", **settings)).run(*batch).loss for settings in lists]
    assert len(set(losses)) == len(lists)
    assert (
        eager.network(Policy("bfloat16", deny_ops="linear", allow_ops="norm")).run(*batch).loss == losses[4]
    )
    assert (
        eager.network(Policy("bfloat16", deny_ops="linear", allow_layers="head")).run(*batch).loss
        == losses[2]
    )
    with pytest.raises(SettingError, match="'haed'.*'head'"):
        eager.network(Policy("bfloat16", deny_layers="haed"))


@pytest.mark.parametrize("promote", [True, False])
def test_mixed_inputs_are_promoted_unless_the_policy_says_not(harness, promote):
    kit, model = harness.kit, harness.kit.weights({"w": np.ones((1, 1), np.float32)})
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2", promote=promote))
    run = Session(kit, model, amp, lambda one, x: kit.total(kit.matmul(one, kit.weight(model, "w")) + x, one))
    assert run.run([[1]], [[0.001]]).loss == approx(1.001 if promote else 1)


@pytest.mark.parametrize("master_weights", [True, False])
def test_fairseqs_own_test(harness, master_weights):
    kit = harness.kit
    model = kit.weights({"weight": np.array([[3]], np.float32), "bias": np.array([[5]], np.float32)})
    scaler = presets.fairseq(1, scale_window=1, tolerance=1, threshold=1)
    policy = Policy("float16", level="O2", master_weights=master_weights, loss_scale=scaler)

    def l1_loss(x, target, sign):
        y = kit.matmul(x, kit.weight(model, "weight")) + kit.weight(model, "bias")
        return kit.total(y, sign) - kit.total(target, sign)

    run = Session(kit, model, MixedPrecision(model, optim.Adam(0.1, variant="fairseq"), policy), l1_loss)
    report = run.run([[2]], [[12]], [[-1]])
    assert (report.loss, round(report.grad_norm, 4), report.scale) == (1, 2.2361, 2)
    masters = run["weight"], run["bias"]
    assert [round(nearest(value, "float16"), 4) for value in masters] == [3.0996, 5.1016]
    assert masters == approx((3.1, 5.1) if master_weights else (3.099609375, 5.1015625))


def test_the_average_follows_a_half_weight_in_float32(eager):
    run = eager.dictated(Policy("bfloat16", level="O2", ema_decay=0.999), optim.SGD(1))
    assert run.amp.averaged_weights()["w"] == 1
    run.step(-1)
    for _ in range(999):
        run.step(0)
    assert run.amp.averaged_weights()["w"] == approx(2 - 0.999**1000, abs=1e-4)
    run.amp.export(averaged=True)
    assert eager.kit.function(lambda: {"w": eager.kit.weight(run.model, "w")})()["w"] == approx(
        1.632, abs=1e-3
    )


def test_export_leaves_the_masters_in_an_ordinary_model(harness):
    run = harness.dictated(Policy("bfloat16", level="O2"), optim.SGD(0.001))
    run.step(1)
    run.amp.export()
    read = harness.kit.function(lambda one: {"w": harness.kit.total(harness.kit.weight(run.model, "w"), one)})
    assert read(np.ones(1, np.float32))["w"] == np.float32(1) - np.float32(0.001)
    with pytest.raises(AmpError, match="export"):
        run.amp.flush()


def test_the_model_takes_float32_inputs_during_the_run(eager):
    run, ((x, _),) = eager.network(Policy("float16", level="O2")), batches(1)
    plain = eager.network(Policy("float32")).model
    outputs = eager.kit.function(
        lambda x: {"a": eager.kit.forward(run.model, x), "b": eager.kit.forward(plain, x)}
    )(x)
    np.testing.assert_allclose(outputs["a"], outputs["b"], atol=0.01)
