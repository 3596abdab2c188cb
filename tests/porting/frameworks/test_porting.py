"""A port from torch to Keras with one mistake at a time, and what `ampbridge compare` says of it."""

import dataclasses
import functools
import json
import re
import warnings

import keras
import numpy as np
import paddle
import pytest
import tensorflow as tf
import torch

import ampbridge
from ampbridge import AmpWarning, DynamicScale, MixedPrecision, Policy, optim
from ampbridge.cli import main
from ampbridge_paddle.testing import programs
from porting.frameworks import port_corpus
from porting.frameworks.helpers import run_page_here
from support import ROOT

SIZE, STEPS = 16, 6
RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(60, SIZE, 8)).astype("float32")
TARGETS = np.tanh(INPUTS @ RNG.normal(size=(8, 4))).astype("float32")
EXACT = Policy(
    "float16", level="O2", arithmetic="exact", clip_norm=0.5, loss_scale=DynamicScale(1024, growth_interval=4)
)


def adamw(spare=True):
    return optim.AdamW(lr=1e-2, weight_decay=0.01, spare_norms_and_biases=spare)


def original():
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)]
    model = nn.Sequential()
    for name, layer in zip(("first", "norm", "square", "gelu", "head"), layers, strict=True):
        model.add_module(name, layer)
    return model


def copied(target, source=None):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AmpWarning)
        ampbridge.copy_weights(source or original(), target)
    return target


def keras_port(epsilon=1e-5, approximate=False):
    gelu = functools.partial(keras.activations.gelu, approximate=approximate)
    dense, norm = keras.layers.Dense, keras.layers.LayerNormalization(epsilon=epsilon)
    return copied(keras.Sequential([keras.Input((8,)), dense(16), norm, dense(16, gelu), dense(4)]))


def paddle_port():
    nn = paddle.nn
    return copied(
        nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4))
    )


def tools(model):
    """How the model's framework makes a tensor, and takes a mean."""
    if isinstance(model, torch.nn.Module):
        return torch.tensor, torch.mean
    return (
        (paddle.to_tensor, paddle.mean)
        if isinstance(model, paddle.nn.Layer)
        else (tf.constant, tf.reduce_mean)
    )


def train(
    model, path, policy=EXACT, optimizer=None, *, batches=range(STEPS), times=1, mode=None, edit=None, **kept
):
    tensor, mean = tools(model)

    def loss_fn(x, y):
        error = model(x) - y
        return mean(error * error) * times

    amp = MixedPrecision(model, optimizer or adamw(), policy, edit_gradients=edit)
    options = {"backend": "aot_eager"} if mode == "compile" else {}
    step = amp.compile(loss_fn, mode, **options) if mode else functools.partial(amp.step, loss_fn)
    with ampbridge.record(amp, path, **kept):
        for index in batches:
            step(tensor(INPUTS[index]), tensor(TARGETS[index]))
    return path


def compare(a, b):
    status = main(["compare", str(a), str(b), "--json", f"{b}.json"])
    result = json.loads(b.with_name(f"{b.name}.json").read_text())
    assert status == (0 if result["match"] else 1)
    return result


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return train(original(), tmp_path_factory.mktemp("original") / "a", outputs=True)


@pytest.fixture
def locate(baseline):
    def run(port, a=baseline):
        found = compare(a, port)["first_difference"]
        assert found["looks_like"] == "defect"
        assert found["a"] != found["b"]
        return (found["step"], found["stage"], found["tensor"]), found["why"]

    return run


@pytest.mark.parametrize(
    ("port", "mode"),
    [
        (keras_port, None),
        (keras_port, "graph"),
        (paddle_port, None),
        (paddle_port, "to_static"),
        (original, "compile"),
    ],
)
def test_a_correct_port_matches_bit_for_bit(baseline, tmp_path, port, mode):
    result = compare(baseline, train(port(), tmp_path / "b", mode=mode))
    assert result["summary"] == [f"Match: {STEPS} steps agree bit for bit."]
    assert {(gap["gradient"], gap["weight"]) for gap in result["tensors"]} == {(0, 0)}


@pytest.mark.parametrize(("dtype", "level"), [("float16", "O2"), ("bfloat16", "O1"), ("float32", "O1")])
def test_a_correct_port_raises_no_alarm_under_native(tmp_path, dtype, level):
    policy = Policy(
        dtype, level=level, clip_norm=0.5, loss_scale=EXACT.loss_scale if level == "O2" else "auto"
    )
    settings = {"policy": policy, "batches": range(12 if level == "O2" else 60)}
    a = train(original(), tmp_path / "a", **settings, outputs=[1, 5])
    for b in (
        train(keras_port(), tmp_path / "keras", **settings, mode="graph"),
        train(paddle_port(), tmp_path / "paddle", **settings, outputs=[1, 5]),
    ):
        result = compare(a, b)
        assert result["match"], result["summary"]
    shifted = train(paddle_port(), tmp_path / "shifted", policy, batches=[0, 1, 3])
    assert compare(a, shifted)["first_difference"]["step"] == 3


def test_a_long_native_port_raises_no_alarm(tmp_path, monkeypatch):
    """Its gradients end as far apart as those of unrelated runs."""
    monkeypatch.setitem(port_corpus.STEPS, "conv", 150)
    for framework in ("torch", "keras"):
        port_corpus.record(port_corpus.Case(1, "conv", "sgd", "float16"), framework, tmp_path / framework)
    result = compare(tmp_path / "torch", tmp_path / "keras")
    assert result["match"], result["summary"]
    assert result["horizon"]["step"] > 10


def test_small_mistakes_under_native(locate, tmp_path):
    half, full = Policy("bfloat16"), Policy("float32")
    a, wide = (train(original(), tmp_path / p.dtype, p, batches=[0]) for p in (half, full))
    place, _ = locate(train(keras_port(epsilon=2e-5), tmp_path / "b", half, batches=[0]), a)
    assert place == (1, "forward", "norm")
    place, _ = locate(train(keras_port(), tmp_path / "b", half, adamw(spare=False), batches=[0]), a)
    assert place[:2] == (1, "update")
    place, _ = locate(train(keras_port(approximate=True), tmp_path / "b", full, batches=[0]), wide)
    assert place[0] == 1


def test_a_transposed_square_weight(locate, tmp_path):
    port = keras_port()
    kernel = port.layers[2].kernel
    kernel.assign(kernel.numpy().T)
    place, why = locate(train(port, tmp_path / "b", batches=[0]))
    assert place == (0, "start", "square.weight")
    assert "transposed" in why


def test_another_norm_epsilon(locate, tmp_path):
    place, why = locate(train(keras_port(epsilon=1e-3), tmp_path / "b", batches=[0], outputs=1))
    assert place == (1, "forward", "norm")
    assert "epsilon 1e-05 in A and 0.001 in B" in why


def test_tanh_for_erf_in_gelu(locate, tmp_path):
    place, why = locate(train(keras_port(approximate=True), tmp_path / "b", batches=[0], outputs=1))
    assert place == (1, "forward", "head")
    assert "the output of square still agrees" in why


def test_the_adam_of_keras_for_that_of_torch(locate, tmp_path):
    model = original()
    a = train(
        model, tmp_path / "a", optimizer=torch.optim.Adam(model.parameters(), 1e-2, eps=1e-8), batches=[0]
    )
    b = train(keras_port(), tmp_path / "b", optimizer=keras.optimizers.Adam(1e-2, epsilon=1e-8), batches=[0])
    place, why = locate(b, a)
    assert place == (1, "update", "first.weight")
    assert "formula" in why


def test_the_same_formula_in_another_kernel_is_rounding(tmp_path):
    model = original()
    a = train(model, tmp_path / "a", optimizer=torch.optim.Adam(model.parameters(), 1e-2), batches=[0])
    found = compare(a, train(keras_port(), tmp_path / "b", optimizer=optim.Adam(1e-2), batches=[0]))
    assert (found["first_difference"]["stage"], found["first_difference"]["looks_like"]) == (
        "update",
        "rounding",
    )


def test_weight_decay_on_biases(locate, tmp_path):
    place, _ = locate(train(keras_port(), tmp_path / "b", optimizer=adamw(spare=False), batches=[0]))
    assert place == (1, "update", "first.bias")


def test_a_sum_for_a_mean(locate, tmp_path):
    place, why = locate(train(keras_port(), tmp_path / "b", times=SIZE, batches=[0], outputs=1))
    assert place == (1, "forward", None)
    assert f"{SIZE} times the other" in why
    assert "look at the loss" in why


def test_clipping_before_unscaling(locate, tmp_path):
    def clip_scaled(gradients):
        clipped, _ = tf.clip_by_global_norm([g * 1024 for g in gradients.values()], 0.5)
        return {name: g / 1024 for name, g in zip(gradients, clipped, strict=True)}

    place, why = locate(train(keras_port(), tmp_path / "b", edit=clip_scaled, batches=[0]))
    assert place == (1, "gradient", "head.bias")
    assert "wrong clipping" in why


def test_a_growth_interval_off_by_one(locate, tmp_path):
    late = dataclasses.replace(EXACT, loss_scale=DynamicScale(1024, growth_interval=5))
    place, why = locate(train(keras_port(), tmp_path / "b", late, batches=range(4)))
    assert place == (4, "scale", None)
    assert "growth interval" in why


def test_a_shifted_batch(locate, tmp_path):
    place, why = locate(train(keras_port(), tmp_path / "b", batches=[0, 1, 3], outputs=[3]))
    assert place == (3, "forward", "first")
    assert "same batch" in why


@pytest.mark.long
def test_the_users_own_tf_function(baseline, tmp_path):
    model = keras_port()
    amp = MixedPrecision(model, adamw(), EXACT)
    step = tf.function(lambda x, y: amp.step(lambda: tf.reduce_mean(tf.square(model(x) - y))))
    with ampbridge.record(amp, tmp_path / "b") as recorder:
        for index in range(STEPS):
            recorder.add(step(INPUTS[index], TARGETS[index]))
    result = compare(baseline, tmp_path / "b")
    assert result["match"]
    assert {gap["gradient"] for gap in result["tensors"]} == {0}
    with pytest.warns(AmpWarning, match="holds no step"), ampbridge.record(amp, tmp_path / "c"):
        step(INPUTS[0], TARGETS[0])


@pytest.mark.long
def test_a_v1_graph(baseline, tmp_path):
    values = keras_port().get_weights()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        dense, norm = keras.layers.Dense, keras.layers.LayerNormalization(epsilon=1e-5)
        model = keras.Sequential([keras.Input((8,)), dense(16), norm, dense(16, "gelu"), dense(4)])
        amp = MixedPrecision(model, adamw(), EXACT)
        session.run(tf.compat.v1.global_variables_initializer())
        session.run([w.value.assign(value) for w, value in zip(model.weights, values, strict=True)])
        x, y = (tf.compat.v1.placeholder("float32", (SIZE, width)) for width in (8, 4))
        with ampbridge.record(amp, tmp_path / "b") as recorder:
            fetches = recorder.fetches(amp.step(lambda: tf.reduce_mean(tf.square(model(x) - y))))
            for index in range(STEPS):
                recorder.add(session.run(fetches, {x: INPUTS[index], y: TARGETS[index]}))
    result = compare(baseline, tmp_path / "b")
    assert result["match"]
    assert {gap["gradient"] for gap in result["tensors"]} == {0}


def test_a_paddle_program(baseline, tmp_path):
    nn, static = paddle.nn, paddle.static
    with programs.entered("pir"):
        model = nn.Sequential(
            nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)
        )
        amp, executor = MixedPrecision(model, adamw(), EXACT), static.Executor()
        executor.run(static.default_startup_program())
        copied(amp)
        x, y = static.data("x", [SIZE, 8]), static.data("y", [SIZE, 4])
        with ampbridge.record(amp, tmp_path / "b") as recorder:
            fetches = recorder.fetches(amp.step(lambda: paddle.mean(paddle.square(model(x) - y))))
            for index in range(STEPS):
                values = executor.run(
                    feed={"x": INPUTS[index], "y": TARGETS[index]}, fetch_list=[*fetches.values()]
                )
                recorder.add(dict(zip(fetches, values, strict=True)))
    result = compare(baseline, tmp_path / "b")
    assert result["match"]
    assert {gap["gradient"] for gap in result["tensors"]} == {0}


def test_the_guide_prints_what_it_says(tmp_path, capfd):
    run_page_here("docs/porting.md", tmp_path)
    printed = capfd.readouterr().out
    verdicts = re.compile(r"^(?:Likely cause|First difference|Match):.*", re.MULTILINE)
    quoted = verdicts.findall((ROOT / "docs/porting.md").read_text())
    assert len(quoted) == 5
    assert verdicts.findall(printed) == quoted
