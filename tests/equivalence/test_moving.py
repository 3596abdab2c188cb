"""Weights and whole runs move between the three frameworks."""

import contextlib
import itertools
import json

import keras
import numpy as np
import paddle
import pytest
import tensorflow as tf
import torch
from keras import layers as kl
from paddle import nn as pn
from torch import nn as tn

import ampbridge_paddle.workloads
import ampbridge_tensorflow.workloads
import ampbridge_torch.workloads
from ampbridge import (
    AmpWarning,
    CheckpointError,
    DynamicScale,
    MixedPrecision,
    Policy,
    SettingError,
    copy_weights,
    optim,
)
from ampbridge.conformance.rig import assert_same_state
from ampbridge.equivalence.workloads import Case, make_workload
from ampbridge_paddle import programs
from support import DATA, ROOT

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")
TENSORS = {"torch": torch.tensor, "paddle": paddle.to_tensor, "keras": tf.constant}
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def scrambled(model):
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                values = torch.tensor(normal(*tensor.shape)) / 2
                tensor.copy_(values.abs() + 0.5 if "running_var" in name else values)
    return model


def output(model, x, attends=False):
    """In evaluation, with channels first."""
    if isinstance(model, keras.Layer):
        image = isinstance(model, Images)
        x = np.moveaxis(x, 1, -1) if image else x
        y = np.array(model(*[tf.constant(x)] * (1 + attends)))
        return np.moveaxis(y, -1, 1) if image else y
    model.eval()
    y = model(*[(torch.tensor if isinstance(model, tn.Module) else paddle.to_tensor)(x)] * (1 + 2 * attends))
    return (y[0] if isinstance(y, tuple) else y).detach().numpy()


class Images(keras.Sequential):
    """Takes and gives its channels last."""


def images(*layers):
    return Images(list(layers))


# Channels and windows are of one size wherever they can be, so that no shape gives a layout away.
LAYERS = {
    "linear": ((2, 3), lambda: (tn.Linear(3, 3), pn.Linear(3, 3), kl.Dense(3))),
    "einsum": (
        (2, 3),
        lambda: (tn.Linear(3, 3), pn.Linear(3, 3), kl.EinsumDense("ab,cb->ac", 3, bias_axes="c")),
    ),
    "conv1d": ((2, 3, 7), lambda: (tn.Conv1d(3, 3, 3, 2), pn.Conv1D(3, 3, 3, 2), images(kl.Conv1D(3, 3, 2)))),
    "conv2d": (
        (2, 3, 5, 5),
        lambda: (tn.Conv2d(3, 3, 3, 1, 1), pn.Conv2D(3, 3, 3, 1, "SAME"), images(kl.Conv2D(3, 3, 1, "same"))),
    ),
    "conv3d": ((1, 2, 3, 3, 3), lambda: (tn.Conv3d(2, 2, 2), pn.Conv3D(2, 2, 2), images(kl.Conv3D(2, 2)))),
    "grouped": (
        (2, 4, 4, 4),
        lambda: (
            tn.Conv2d(4, 4, 2, groups=2),
            pn.Conv2D(4, 4, 2, groups=2),
            images(kl.Conv2D(4, 2, groups=2)),
        ),
    ),
    "depthwise": (
        (2, 2, 4, 4),
        lambda: (
            tn.Conv2d(2, 4, 2, groups=2),
            pn.Conv2D(2, 4, 2, groups=2),
            images(kl.DepthwiseConv2D(2, depth_multiplier=2)),
        ),
    ),
    "separable": (
        (2, 2, 4, 4),
        lambda: (
            tn.Sequential(tn.Conv2d(2, 2, 2, groups=2, bias=False), tn.Conv2d(2, 2, 1)),
            pn.Sequential(pn.Conv2D(2, 2, 2, groups=2, bias_attr=False), pn.Conv2D(2, 2, 1)),
            images(kl.SeparableConv2D(2, 2)),
        ),
    ),
    "transposed": (
        (2, 4, 3, 3),
        lambda: (
            tn.ConvTranspose2d(4, 4, 4, 2, 1),
            pn.Conv2DTranspose(4, 4, 4, 2, 1),
            images(kl.Conv2DTranspose(4, 4, 2, "same")),
        ),
    ),
    "embedding": ((2, 3), lambda: (tn.Embedding(3, 3), pn.Embedding(3, 3), kl.Embedding(3, 3))),
    "attention": (
        (2, 3, 4),
        lambda: (
            tn.MultiheadAttention(4, 2, batch_first=True),
            pn.MultiHeadAttention(4, 2),
            kl.MultiHeadAttention(2, 2),
        ),
    ),
    "layer norm": ((2, 4), lambda: (tn.LayerNorm(4), pn.LayerNorm(4), kl.LayerNormalization(epsilon=1e-5))),
    "rms norm": ((2, 4), lambda: (tn.RMSNorm(4, 1e-6), kl.RMSNormalization(epsilon=1e-6))),
    "group norm": (
        (2, 4, 3, 3),
        lambda: (tn.GroupNorm(2, 4), pn.GroupNorm(2, 4), images(kl.GroupNormalization(2, epsilon=1e-5))),
    ),
    "instance norm": (
        (2, 4, 3, 3),
        lambda: (
            tn.InstanceNorm2d(4, affine=True),
            pn.InstanceNorm2D(4),
            images(kl.GroupNormalization(-1, epsilon=1e-5)),
        ),
    ),
    "batch norm": (
        (2, 3, 3, 3),
        lambda: (tn.BatchNorm2d(3), pn.BatchNorm2D(3), images(kl.BatchNormalization(-1, 0.9, 1e-5))),
    ),
    "gru": (
        (2, 3, 3),
        lambda: (tn.GRU(3, 3, batch_first=True), pn.GRU(3, 3), kl.GRU(3, return_sequences=True)),
    ),
    "two-way grus": (
        (2, 3, 4),
        lambda: (
            tn.GRU(4, 2, 2, batch_first=True, bidirectional=True),
            pn.GRU(4, 2, 2, "bidirect"),
            keras.Sequential([kl.Bidirectional(kl.GRU(2, return_sequences=True)) for _ in range(2)]),
        ),
    ),
    "rnn": ((2, 3, 3), lambda: (tn.RNN(3, 3, batch_first=True), pn.SimpleRNN(3, 3))),
    "lstm": ((2, 3, 8), lambda: (tn.LSTM(8, 2, batch_first=True), pn.LSTM(8, 2))),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_stock_layer_computes_the_same_after_a_round_trip(layer):
    shape, make = LAYERS[layer]
    x = RNG.integers(0, 3, shape) if layer == "embedding" else normal(*shape)
    models, attends = [*make(), make()[0]], layer == "attention"
    expected = output(scrambled(models[0]), x, attends)
    for source, target in itertools.pairwise(models):
        assert not np.allclose(output(target, x, attends), expected)
        copy_weights(source, target)
        np.testing.assert_allclose(output(target, x, attends), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(models[-1].state_dict(), models[0].state_dict(), rtol=0, atol=0)


def test_keras_holds_the_sum_of_an_lstms_two_biases():
    x, ours = normal(2, 3, 8), scrambled(tn.LSTM(8, 2, batch_first=True))
    for source, target in itertools.pairwise([ours, kl.LSTM(2, return_sequences=True), pn.LSTM(8, 2)]):
        output(target, x)
        with pytest.warns(AmpWarning, match="two biases"):
            copy_weights(source, target)
        np.testing.assert_allclose(output(target, x), output(ours, x), atol=1e-5)


def built(*layers, shape=(3,)):
    return keras.Sequential([keras.Input(shape), *layers])


def test_a_refusal_lists_both_sides_and_changes_nothing():
    source = tn.ModuleDict({"body": tn.Linear(3, 3), "head": tn.Linear(3, 2)})
    target = built(kl.Dense(3), kl.Dense(5, name="classes"))
    before = target.get_weights()
    with pytest.raises(SettingError, match=r"(?s)source: 'head.weight'.*target: 'classes.kernel'"):
        copy_weights(source, target)
    np.testing.assert_equal(target.get_weights(), before)
    assert len(copy_weights(source, target, {"head": None, "classes": None}).pairs) == 2
    np.testing.assert_equal(target.get_weights()[0], source.body.weight.detach().numpy().T)
    np.testing.assert_equal(target.get_weights()[2:], before[2:])


@pytest.mark.parametrize(
    ("thing", "cause"), [({}, "No plugin knows"), (kl.Dense(3), "not built"), (tn.ReLU(), "no weights")]
)
def test_what_is_no_built_model_is_refused(thing, cause):
    with pytest.raises(SettingError, match=cause):
        copy_weights(tn.Linear(3, 3), thing)


def test_a_bare_square_matrix_is_never_guessed():
    source, target = tn.Linear(3, 3, bias=False), pn.Layer()
    target.w = target.create_parameter([3, 3])
    with pytest.raises(SettingError, match="no partner"):
        copy_weights(source, target)
    copy_weights(source, target, {"weight": ("w", "transposed")})
    np.testing.assert_equal(target.w.numpy(), source.weight.detach().numpy().T)
    with pytest.warns(AmpWarning, match="'w', which is square"):
        copy_weights(target, tn.ParameterDict({"w": torch.zeros(3, 3)}))


def test_a_tie_on_one_side_only():
    tied, apart = (tn.Sequential(tn.Embedding(3, 3), tn.Linear(3, 3)) for _ in range(2))
    tied[1].weight = tied[0].weight
    with pytest.raises(SettingError, match="target ties"):
        copy_weights(apart, tied)
    with pytest.warns(AmpWarning, match="source ties '0.weight'"):
        copy_weights(tied, apart)
    assert torch.equal(apart[1].weight, tied[0].weight)
    assert copy_weights(apart, tied).complete


@pytest.mark.parametrize(
    ("make", "warning"),
    [
        (lambda: (tn.LayerNorm(3), built(kl.LayerNormalization())), "epsilon.*1e-05.*0.001"),
        (lambda: (tn.BatchNorm1d(3, momentum=0.9), pn.BatchNorm1D(3, 0.9)), "momentum.*0.1 .*0.9"),
        (lambda: (tn.Conv2d(3, 3, 3), pn.Conv2D(3, 3, 3, 2)), "stride.*1 .*2"),
        (lambda: (tn.Conv1d(3, 3, 3, 2, 1), built(kl.Conv1D(3, 3, 2, "same"), shape=(8, 3))), "padding"),
        (lambda: (tn.MultiheadAttention(4, 2), pn.MultiHeadAttention(4, 1)), "heads.*2 .*1"),
        (
            lambda: (
                tn.Sequential(tn.Conv2d(3, 2, 3), tn.Flatten(), tn.Linear(8, 1)),
                built(kl.Conv2D(2, 3), kl.Flatten(), kl.Dense(1), shape=(4, 4, 3)),
            ),
            "Flatten.*channels first.*channels last",
        ),
    ],
)
def test_settings_that_differ_are_warned_of(make, warning):
    with pytest.warns(AmpWarning, match=warning):
        copy_weights(*make())


def test_a_port_that_pads_and_permutes_by_hand_raises_no_alarm():
    source = tn.Sequential(tn.Conv2d(3, 2, 3, 2, 1), tn.Flatten(), tn.Linear(8, 1))
    layers = kl.ZeroPadding2D(), kl.Conv2D(2, 3, 2), kl.Permute((3, 1, 2)), kl.Flatten(), kl.Dense(1)
    target, x = built(*layers, shape=(4, 4, 3)), normal(2, 3, 4, 4)
    copy_weights(source, target)
    np.testing.assert_allclose(output(target, np.moveaxis(x, 1, -1)), output(source, x), atol=1e-5)


@pytest.mark.parametrize("passing", ["run", "model"])
def test_a_live_run_gives_and_takes_its_masters(passing):
    model, between = tn.Sequential(tn.Linear(3, 3)), pn.Linear(3, 3)
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2"))
    copy_weights(amp if passing == "run" else model, between)
    np.testing.assert_equal(between.weight.numpy(), amp.master_weights()["0.weight"].T)
    between.weight.set_value(np.full((3, 3), 1.001, np.float32))
    copy_weights(between, amp if passing == "run" else model)
    np.testing.assert_equal(amp.master_weights()["0.weight"], np.float32(1.001))
    assert model[0].weight.dtype == torch.bfloat16
    with pytest.raises(SettingError, match="holds the master"):
        copy_weights(between, model[0])


def test_models_that_came_in_half_stay_so():
    source, between, target = tn.Linear(3, 3).half(), pn.Linear(3, 3), tn.Linear(3, 3).half()
    between.to(dtype="float16")
    copy_weights(source, between)
    copy_weights(between, target)
    assert between.weight.dtype == paddle.float16
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


# Whole runs


class Run:
    def __init__(self, framework, model, loss_fn, optimizer, policy):
        self.tensor, self.amp = TENSORS[framework], MixedPrecision(model, optimizer, policy)
        self.loss_fn = loss_fn

    def train(self, batches):
        reports = [self.amp.step(self.loss_fn, *map(self.tensor, batch)) for batch in batches]
        return [(float(r.loss), float(r.scale), bool(r.skipped), float(r.grad_norm)) for r in reports]


def workload_run(framework, case):
    """Only torch's starts from the workload's weights."""
    workload = make_workload(case)
    if framework == "torch":
        model = loss_fn = ampbridge_torch.workloads.build(workload)
    elif framework == "paddle":
        model = loss_fn = ampbridge_paddle.workloads.MODELS[case.workload](workload)
    else:
        model = ampbridge_tensorflow.workloads.MODELS[case.workload](workload)
        model(*map(tf.constant, workload.batches[0]))

        def loss_fn(*batch):
            return model(*batch, training=True)

    return Run(framework, model, loss_fn, workload.optimizer, workload.policy)


def sequential_run(framework, optimizer=None):
    if framework == "keras":
        norm = kl.BatchNormalization(momentum=0.9, epsilon=1e-5)
        model = built(kl.Dense(3), norm, kl.Dropout(0.0), kl.Dense(3, "tanh"), kl.Dense(3))
    else:
        nn, norm = (tn, tn.BatchNorm1d) if framework == "torch" else (pn, pn.BatchNorm1D)
        model = nn.Sequential(nn.Linear(3, 3), norm(3), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    if framework == "torch":
        for place, parameter in enumerate(model.parameters()):
            parameter.data = torch.tensor(np.random.default_rng(place).random(parameter.shape, np.float32))

    def loss_fn(x, y):
        error = (model(x, training=True) if framework == "keras" else model(x)) - y
        return tf.reduce_mean(error * error) if framework == "keras" else (error * error).mean()

    scale = DynamicScale(2.0**8, growth_interval=2)
    policy = Policy("float16", level="O2", arithmetic="exact", loss_scale=scale, accumulate=3, ema_decay=0.9)
    return Run(framework, model, loss_fn, optimizer(model) if optimizer else optim.AdamW(0.01), policy)


def assert_same_but_for_batch_counts(*amps):
    assert_same_state(*({k: v for k, v in a.state_dict().items() if "num_batches" not in k} for a in amps))


def assert_relay_equals_one_run(make, batches, folder):
    """Ten steps in each framework and back to torch, against thirty in torch."""
    straight = make("torch")
    expected, got, path = straight.train(batches), [], folder / "state"
    for leg, framework in enumerate(["torch", "paddle", "keras", "torch"]):
        run = make(framework)
        if leg:
            run.amp.load(path)
        got += run.train(batches[10 * leg : 10 * leg + 10])
        run.amp.save(path)
    np.testing.assert_equal(got, expected)
    assert_same_but_for_batch_counts(straight.amp, run.amp)
    return [step for step, (_, _, skipped, _) in enumerate(got) if skipped]


@pytest.mark.parametrize(
    ("name", "dtype", "level"),
    [("conv", "float16", "O1"), ("conv", "bfloat16", "O2"), ("bert", "float16", "O2")],
)
def test_a_workload_moves_through_all_three_frameworks(name, dtype, level, tmp_path):
    case = Case(name, dtype, level, "exact", 30)
    skips = assert_relay_equals_one_run(
        lambda f: workload_run(f, case), make_workload(case).batches, tmp_path
    )
    assert bool(skips) == (dtype == "float16")


def test_a_sequential_moves_in_mid_window(tmp_path):
    batches = [(normal(8, 3), normal(8, 3)) for _ in range(30)]
    for spoiled in (9, 20):  # Before a move and after one: the next framework must undo the whole window.
        batches[spoiled][1][0, 0] = 1e6
    assert assert_relay_equals_one_run(sequential_run, batches, tmp_path) == [11, 20]


@pytest.mark.parametrize("mode", ["v1", "pir", "static"])
def test_a_checkpoint_passes_through_a_graph(mode):
    source, back = sequential_run("torch"), sequential_run("torch").amp
    source.train([(normal(8, 3), normal(8, 3)) for _ in range(4)])
    with tf.compat.v1.Session(graph=tf.Graph()) if mode == "v1" else programs.entered(mode) as session:
        between = sequential_run("keras" if mode == "v1" else "paddle").amp
        if mode == "v1":
            session.run(tf.compat.v1.global_variables_initializer())
        else:
            paddle.static.Executor().run(paddle.static.default_startup_program())
        between.load_state_dict(source.amp.state_dict())
        back.load_state_dict(between.state_dict())
    assert_same_but_for_batch_counts(source.amp, back)


def test_flags_in_mid_window_follow_their_weights():
    ours = tn.ModuleDict({"used": tn.Linear(3, 3), "idle": tn.Linear(3, 3)})
    theirs = pn.LayerDict({"idle": pn.Linear(3, 3), "used": pn.Linear(3, 3)})
    first, second = (
        MixedPrecision(m, optim.AdamW(0.1), Policy("bfloat16", accumulate=2)) for m in (ours, theirs)
    )
    first.step(lambda: ours.used(torch.ones(1, 3)).sum())
    second.load_state_dict(first.state_dict())
    before = second.master_weights()
    assert second.flush().applied
    changed = [name for name, value in second.master_weights().items() if (value != before[name]).any()]
    assert changed == ["used.weight", "used.bias"]


def test_a_checkpoint_takes_a_mapping_and_warns_of_settings():
    ours = tn.ModuleDict({"norm": tn.LayerNorm(3), "head": tn.Linear(3, 2)})
    first = MixedPrecision(scrambled(ours), optim.AdamW(), Policy("bfloat16"))
    theirs = built(kl.LayerNormalization(), kl.Dense(5, name="head"), kl.Dropout(0.5))
    second = MixedPrecision(theirs, optim.AdamW(), Policy("bfloat16"))
    before = second.state_dict()
    with pytest.raises(CheckpointError, match=r"(?s)checkpoint: 'head.weight'.*model: 'head.kernel'"):
        second.load_state_dict(first.state_dict())
    with pytest.warns(AmpWarning, match="epsilon"):
        second.load_state_dict(first.state_dict(), mapping={"head": None})
    moved = {
        "weight/0.gamma": ours.norm.weight.detach().numpy(),
        "weight/0.beta": ours.norm.bias.detach().numpy(),
    }
    assert_same_state(second.state_dict(), before | moved)


def with_header(state, **changes):
    header = json.loads(state["header"]) | changes
    return state | {"header": json.dumps({key: value for key, value in header.items() if value is not None})}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (
            lambda s: sequential_run("torch", lambda m: torch.optim.AdamW(m.parameters())).amp.state_dict(),
            "native",
        ),
        (lambda s: with_header(s, pieces=None), "without a description"),
        (lambda s: with_header(s, pieces=[{"layer": 1}]), "damaged"),
        (lambda s: with_header(s, trainable=[]), "frozen"),
        (lambda s: s | {"weight/0.weight": np.zeros(2, np.float32)}, "'0.weight' is not of the size"),
        (
            lambda s: {k: v for k, v in s.items() if k != "buffer/1.running_var"},
            "lacks the buffer '1.running_var'",
        ),
        (lambda s: s | {"window/used": np.zeros((1, 2), np.float32)}, "open window"),
    ],
)
def test_a_checkpoint_that_cannot_move_changes_nothing(spoil, cause):
    source, target = sequential_run("torch"), sequential_run("paddle").amp
    source.train([(normal(8, 3), normal(8, 3))])
    before = target.state_dict()
    with pytest.raises(CheckpointError, match=cause):
        target.load_state_dict(spoil(source.amp.state_dict()))
    assert_same_state(before, target.state_dict())


def test_the_sample_checkpoint_still_moves():
    path, ours, theirs = (
        DATA / "formats" / "checkpoint-1-moving.safetensors",
        *map(sequential_run, ("torch", "keras")),
    )
    ours.amp.load(path)
    theirs.amp.load(path)
    batches = [(normal(8, 3), normal(8, 3)) for _ in range(3)]
    np.testing.assert_equal(theirs.train(batches), ours.train(batches))


def test_layer_outputs_are_alike_in_all_three():
    class Keeper(dict):
        keep_output = dict.__setitem__

        def wants_outputs(self):
            return True

        def stepped(self, report):
            pass

    case, seen = Case("conv", "float16", "O2", "exact", 1), [Keeper() for _ in TENSORS]
    runs = [workload_run(framework, case) for framework in TENSORS]
    for run in runs[1:]:
        copy_weights(runs[0].amp, run.amp)
    for run, keeper in zip(runs, seen, strict=True):
        with run.amp.observed_by(keeper):
            run.train(make_workload(case).batches)
        assert list(keeper) == ["conv1", "norm1", "conv2", "norm2", "head"]
        for layer, value in keeper.items():
            np.testing.assert_allclose(value, seen[0][layer], atol=1e-12)


def test_the_page_runs(tmp_path):
    """In this process, since another would spend longer on importing three frameworks than on the page."""
    blocks = (ROOT / "docs" / "moving.md").read_text().split("```python\n")[1:]
    assert blocks
    with contextlib.chdir(tmp_path):
        exec("\n".join(block.partition("```")[0] for block in blocks), {})
