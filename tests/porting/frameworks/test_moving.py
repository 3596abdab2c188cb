"""Checkpoints move between the three frameworks."""

import json

import numpy as np
import paddle
import pytest
import tensorflow as tf
import torch
from keras import layers as kl
from paddle import nn as pn
from torch import nn as tn

import ampbridge_paddle.testing.workloads
import ampbridge_tensorflow.testing.workloads
import ampbridge_torch.testing.workloads
from ampbridge import (
    AmpWarning,
    CheckpointError,
    DynamicScale,
    MixedPrecision,
    Policy,
    copy_weights,
    optim,
)
from ampbridge.conformance.harness import assert_same_state
from ampbridge.equivalence.workloads import Case, make_workload
from ampbridge_paddle.testing import programs
from porting.frameworks.helpers import built, normal, run_page_here, scrambled
from support import DATA

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning", "ignore:Only their order")
TENSORS = {"torch": torch.tensor, "paddle": paddle.to_tensor, "keras": tf.constant}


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
        model = loss_fn = ampbridge_torch.testing.workloads.build(workload)
    elif framework == "paddle":
        model = loss_fn = ampbridge_paddle.testing.workloads.MODELS[case.workload](workload)
    else:
        model = ampbridge_tensorflow.testing.workloads.MODELS[case.workload](workload)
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
    [
        ("conv", "float16", "O1"),
        pytest.param("conv", "bfloat16", "O2", marks=pytest.mark.long),
        pytest.param("bert", "float16", "O2", marks=pytest.mark.long),
        ("dropout", "float16", "O2"),
    ],
)
def test_a_workload_moves_through_all_three_frameworks(name, dtype, level, tmp_path):
    case = Case(name, dtype, level, "exact", 30)
    skips = assert_relay_equals_one_run(
        lambda f: workload_run(f, case), make_workload(case).batches, tmp_path
    )
    assert bool(skips) == (dtype == "float16")


def test_a_sequential_moves_in_the_middle_of_gradient_accumulation(tmp_path):
    batches = [(normal(8, 3), normal(8, 3)) for _ in range(30)]
    for step in (9, 20):  # Overflow before a move and after one: the next framework must skip that update.
        batches[step][1][0, 0] = 1e6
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


def test_which_parameters_have_a_gradient_moves_with_them():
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
            "lacks the buffer entry '1.running_var'",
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
    run_page_here("docs/moving.md", tmp_path)
