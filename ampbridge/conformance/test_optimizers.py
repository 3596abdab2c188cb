"""The neutral formulas, learning rates that change, and several optimizers."""

import math

import numpy as np
import pytest
from pytest import approx

from ampbridge import DynamicScale, MixedPrecision, Policy, SettingError, optim
from ampbridge.conformance.harness import Session

GRADIENTS = [0.5, -2.0, 1e-6, 3.0]


def adam(form, eps, decay, decoupled):
    """Each variant as its own framework states it, in float64."""
    w, m, v = 1.0, 0.0, 0.0
    for t, g in enumerate(GRADIENTS, 1):
        g += 0 if decoupled else decay * w
        m, v, c1, c2 = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g, 1 - 0.9**t, 1 - 0.999**t
        direction = {
            "torch": m / c1 / (math.sqrt(v / c2) + eps),
            "keras": math.sqrt(c2) / c1 * m / (math.sqrt(v) + eps),
            "bert": m / (math.sqrt(v) + eps),
        }[form]
        w -= 0.1 * (direction + (decay * w if decoupled else 0))
    return w


def sgd(momentum, nesterov, decay):
    w, v = 1.0, 0.0
    for g in GRADIENTS:
        g += decay * w
        v = momentum * v + g
        w -= 0.1 * (g + momentum * v if nesterov else v)
    return w


FORMULAS = {
    "sgd": (optim.SGD, {}, sgd(0, False, 0)),
    "momentum": (optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}, sgd(0.9, False, 0.1)),
    "nesterov": (optim.SGD, {"momentum": 0.9, "nesterov": True}, sgd(0.9, True, 0)),
    "adam": (optim.Adam, {"weight_decay": 0.1, "eps": 0.01}, adam("torch", 0.01, 0.1, False)),
    "adamw": (optim.AdamW, {}, adam("torch", 1e-8, 0.01, True)),
    "paddle": (optim.Adam, {"variant": "paddle"}, adam("torch", 1e-8, 0, False)),
    "keras": (optim.AdamW, {"variant": "keras", "eps": 0.01}, adam("keras", 0.01, 0.004, True)),
    "fairseq": (optim.Adam, {"variant": "fairseq", "weight_decay": 0.1}, adam("keras", 1e-8, 0.1, True)),
    "bert": (optim.AdamW, {"variant": "bert"}, adam("bert", 1e-6, 0.01, True)),
}


@pytest.mark.parametrize("arithmetic", ["native", "exact"])
def test_every_formula(harness, arithmetic):
    optimizers = [kind(0.1, params=name, **settings) for name, (kind, settings, _) in FORMULAS.items()]
    run = harness.dictated(Policy("float16", arithmetic=arithmetic), optimizers, dict.fromkeys(FORMULAS, 1))
    for gradient in GRADIENTS:
        run.step(*[gradient] * len(FORMULAS))
    assert {name: run[name] for name in FORMULAS} == approx({k: v[2] for k, v in FORMULAS.items()}, rel=2e-6)


def test_the_adam_variants_differ_where_epsilon_matters(eager):
    optimizers = [optim.Adam(0.1, eps=1e-7, variant=name, params=name) for name in ("torch", "keras")]
    run = eager.dictated(Policy("float32"), optimizers, {"torch": 1, "keras": 1})
    run.step(1e-6, 1e-6)
    assert (run["torch"], run["keras"]) == approx((0.90909, 0.97597), abs=1e-5)


@pytest.mark.parametrize(("rule", "coefficient"), [("paddle", 0.5), ("torch", 1 / 3), ("tensorflow", 0.5)])
def test_clipping_rules(eager, rule, coefficient):
    run = eager.dictated(Policy("float32", clip_norm=1e-6, clip_rule=rule), optim.SGD(1), {"w": 0})
    run.step(0)
    run.step(2e-6)
    assert run["w"] == approx(-2e-6 * coefficient, rel=1e-5)


def test_groups_and_decay_that_spares_norms_and_biases(eager):
    groups = [optim.Group("head.*", lr_scale=2)]
    run = eager.network(
        Policy("float32"), optim.AdamW(0.1, weight_decay=1, groups=groups, spare_norms_and_biases=True)
    )
    before = run.amp.master_weights()
    run.run(np.arange(32).reshape(8, 4), np.zeros((8, 2)))
    shrunk = [
        float(np.linalg.norm(a) / np.linalg.norm(before[k]))
        for k, a in run.amp.master_weights().items()
        if a.any()
    ]
    assert shrunk == approx([0.9, 1, 1, 0.8, 1])


def test_cosine_and_polynomial_schedules(harness):
    schedules = [
        optim.WarmupCosine(2, 6, end_factor=0.1),
        optim.WarmupPolynomial(2, 6, power=2, decay_from_start=True),
    ]
    optimizers = [optim.SGD(1, params=name) for name in "ab"]
    run = harness.dictated(Policy("float32"), optimizers, {"a": 0, "b": 0}, scheduler=schedules)
    path = []
    for _ in range(8):
        run.step(-1, -1)
        path.append((run["a"], run["b"]))
    cosine = [0, 0.5] + [0.1 + 0.45 * (1 + math.cos(math.pi * t / 4)) for t in range(5)] + [0.1]
    polynomial = [0, 0.5] + [(1 - t / 6) ** 2 for t in range(2, 7)] + [0]
    np.testing.assert_allclose(path, np.cumsum([cosine, polynomial], axis=1).T, rtol=1e-6)


@pytest.mark.parametrize("native", [False, True], ids=["neutral", "native"])
def test_a_rate_lowered_between_steps_takes_effect(harness, native):
    made = []

    def make(model):
        made.append(harness.kit.optimizer("sgd", model, 0.1) if native else optim.SGD(0.1))
        return made[0], None

    run = harness.dictated(Policy("bfloat16", level="O2"), make)
    run.step(0)
    if native:
        harness.kit.set_rate(made[0], 0.05)
    else:
        made[0].lr = 0.05
    assert run.step(1).lr == approx(0.05)
    assert run["w"] == approx(0.95)


def test_two_optimizers_share_one_decision(harness):
    policy = Policy("float16", level="O2", loss_scale=DynamicScale(1024))
    run = harness.dictated(policy, [optim.SGD(0.1, params=name) for name in "ab"], {"a": 1, "b": 1})
    report = run.step(1000, 1)
    assert (report.scale, report.overflowed, run["a"], run["b"]) == (512, ("a",), 1, 1)
    run.step(1, 1)
    assert (run["a"], run["b"]) == approx((0.9, 0.9))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_weight_held_by_two_optimizers_gives_both_its_true_gradient(harness, level):
    def make(model):
        return [
            optim.AdamW(0.1, eps=1, weight_decay=0),
            harness.kit.optimizer("sgd", model, 0.01),
            optim.SGD(0.001),
        ], None

    run = harness.dictated(Policy("float16", level=level, loss_scale=1024), make)
    run.step(1)
    assert run["w"] == approx(1 - 0.05 - 0.01 - 0.001)


def test_several_models(harness):
    kit = harness.kit
    models = [kit.weights({"w": np.array([value], np.float32)}) for value in (2, 3)]
    amp = MixedPrecision(models, optim.SGD(0.1), Policy("bfloat16", level="O2"))
    run = Session(
        kit,
        models,
        amp,
        lambda x: kit.total(kit.weight(models[0], "w"), x) * kit.total(kit.weight(models[1], "w"), x),
    )
    assert run.run([1]).loss == 6
    assert (run["0.w"], run["1.w"]) == approx((1.7, 2.8))


def test_a_refused_set_up_changes_nothing(eager):
    kit, policy = eager.kit, Policy("bfloat16", level="O2")
    model, other = (kit.weights({"w": np.array([1.001], np.float32)}) for _ in range(2))
    with pytest.raises(SettingError, match="optimizer is 'adam'"):
        MixedPrecision(model, "adam", policy)
    with pytest.raises(SettingError, match="'x', which matches nothing"):
        MixedPrecision(model, [kit.optimizer("sgd", model, 0.1), optim.SGD(params="x")], policy)
    with pytest.raises(SettingError, match="neutral optimizer cannot follow"):
        MixedPrecision(model, optim.SGD(), policy, scheduler=other)
    assert kit.function(lambda: {"w": kit.weight(model, "w")})()["w"] == np.float32(1.001)
