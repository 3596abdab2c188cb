"""One of two replicas: `python -m paddle.distributed.launch --nproc_per_node 2 replica_worker.py FOLDER`."""

import contextlib
import gc
import os
import sys
import zlib
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import DataParallel, nn

import ampbridge_paddle
import replica_scenarios as shared
from ampbridge import AmpError, MixedPrecision, Policy, SettingError, optim
from ampbridge.backend import host_words
from ampbridge_paddle.testing.kit import PaddleKit


class WrappingKit(PaddleKit):
    def __init__(self):
        super().__init__("dygraph", contextlib.ExitStack())

    def weights(self, values, frozen=()):
        return DataParallel(super().weights(values, frozen))

    def weight(self, model, name):
        return super().weight(model.sublayers()[0], name)

    def network(self, state):
        return DataParallel(super().network(state))


def stack():
    """One weight travels alone, and the rest in a bucket."""
    paddle.seed(0)
    return nn.Sequential(nn.Linear(8, 750), nn.LayerNorm(750), nn.Linear(750, 750), nn.Linear(750, 1))


def inputs(count, rank):
    return paddle.to_tensor(np.random.default_rng(1).normal(size=(count, 2, 4, 8)).astype("float32")[:, rank])


def steps(model, policy, count, rank, *, called=None, own=False, parts=False):
    optimizer = paddle.optimizer.SGD(1e-3, parameters=model.parameters()) if own else optim.SGD(1e-3)
    amp = MixedPrecision(model, optimizer, policy)

    def loss_fn(x):
        return (model if called is None else called)(x).square().mean()

    for x in inputs(count, rank):
        if parts:
            with amp.autocast():
                loss = loss_fn(x)
            amp.backward(loss)
        report = amp.update() if parts else amp.step(loss_fn, x)
    assert report.applied
    return amp, float(report.grad_norm)


def gradients_are_reduced_once_for_each_update(harness, rank, folder):
    for every, reductions in (("window", 2), ("step", 6)):
        model = DataParallel(stack())
        size = sum(int(parameter.size) for parameter in model.parameters())
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
            mock.patch.object(model, "_reducer") as reducer,
        ):
            steps(model, Policy("bfloat16", accumulate=3, reduce_every=every), 6, rank)
        sent = [int(call.args[0].size) for call in reduce.call_args_list]
        assert sent == [size - 750**2, 750**2, 2 + 2 * len(model.parameters())] * reductions
        assert not reducer.mock_calls


def other_ways_to_wrap_and_run_agree(harness, rank, folder):
    found = []
    for level in ("O1", "O2"):
        policy = Policy("float16", level=level, loss_scale=64, accumulate=2)
        passed, called = DataParallel(stack()), DataParallel(stack())
        runs = [
            steps(DataParallel(stack()), policy, 4, rank),
            steps(DataParallel(stack(), find_unused_parameters=True), policy, 4, rank, parts=True),
            steps(DataParallel(stack()), policy, 4, rank, own=True, parts=True),
            steps(passed.sublayers()[0], policy, 4, rank),
            steps(called.sublayers()[0], policy, 4, rank, called=called),
            steps(nn.Sequential(*map(DataParallel, stack())), policy, 4, rank),
        ]
        assert {amp.trainable_names for amp, _ in runs} == {tuple(dict(stack().named_parameters()))}
        norms = [norm for _, norm in runs]
        assert norms == pytest.approx([norms[0]] * len(norms), rel=1e-3)
        found.append(norms)
    return found


def the_wrapper_reduces_again_after_the_run(harness, rank, folder):
    found = []
    for exported in (True, False):
        model = DataParallel(stack())
        amp, _ = steps(model, Policy("bfloat16"), 1, rank)
        if exported:
            amp.export()
        else:
            del amp
            gc.collect()
        model(inputs(1, rank)[0]).square().mean().backward()
        found.append(model.parameters()[0].grad.tolist())
    return found


def what_cannot_work_is_refused(harness, rank, folder):
    with pytest.raises(SettingError, match="reduce_in_half needs NCCL"):
        MixedPrecision(DataParallel(stack()), optim.SGD(), Policy("float16", reduce_in_half=True))
    with pytest.raises(SettingError, match="but not '1.weight'"):
        MixedPrecision([DataParallel(stack()), nn.Linear(1, 1)], optim.SGD(), Policy("float16"))
    with pytest.raises(SettingError, match="to_static cannot hold"):
        MixedPrecision(DataParallel(stack()), optim.SGD(), Policy("float16")).compile(paddle.mean)
    model = stack()
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16"))
    wrapped = DataParallel(model)
    with pytest.raises(AmpError, match="Wrap it first"):
        amp.step(lambda: wrapped(paddle.ones([8])).sum())


def fit_trains_replicas_and_saves_in_mid_window(harness, rank, folder):
    policy = Policy("float16", loss_scale=64, accumulate=2)
    plain_loop, _ = steps(DataParallel(stack()), policy, 2, rank)
    data = [(x, paddle.zeros([4, 1])) for x in inputs(3, rank)]
    model = ampbridge_paddle.Model(stack())
    model.prepare(optim.SGD(1e-3), nn.MSELoss(), policy=policy)
    model.fit(data, data, save_dir=str(folder / "fit"), verbose=0)
    for name, value in plain_loop.master_weights().items():
        np.testing.assert_array_equal(model.amp.master_weights()[name], value)
    model.load(folder / "fit" / "final")
    return float(model.amp.flush().grad_norm)


def a_changed_model_stays_the_same_on_every_replica(harness, rank, folder):
    inner = stack()
    inner[0].weight.stop_gradient, start = True, inner[0].weight.numpy()
    model = DataParallel(inner)
    amp, _ = steps(model, Policy("bfloat16"), 1, rank, own=True)
    paddle.seed(rank)
    inner[0].weight.stop_gradient, inner[3] = False, nn.Linear(750, 2)
    amp.step(lambda x: model(x).square().mean(), inputs(1, rank)[0])
    assert (inner[0].weight.numpy() != start).any()
    return [float(value.sum()) for value in amp.master_weights().values()]


def each_replica_has_its_own_masks(harness, rank, folder):
    model = DataParallel(nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)))
    amp = MixedPrecision(model, optim.SGD(1e-3), Policy("bfloat16", seed=7))
    for step, x in enumerate(inputs(2, rank), 1):
        dropped = amp.step(lambda x: ((y := model(x)).mean(), y), x).extras.numpy()
        np.testing.assert_array_equal(dropped.ravel() != 0, host_words(32, 7, rank, step, 0) >= 2**31)


def replicas_round_alike(harness, rank, folder):
    found = []
    for rounding in ("kahan", "stochastic"):
        model = DataParallel(stack())
        settings = {"accumulate": 2, "clip_norm": 1, "ema_decay": 0.5, "fp8": "rowwise"}
        policy = Policy("bfloat16", level="O2", master_weights=False, rounding=rounding, **settings)
        amp = MixedPrecision(model, optim.AdamW(1e-5, moments="bfloat16"), policy)
        start = amp.master_weights()
        for x in inputs(4, rank):
            amp.step(lambda x, model=model: model(x).square().mean(), x)
        assert (amp.master_weights()["2.weight"] != start["2.weight"]).any()
        found += [zlib.crc32(value.tobytes()) for value in amp.master_weights().values()]
    return found


def the_survivor_gets_the_engines_error(harness, rank, folder):
    run = harness.dictated(Policy("float16", loss_scale=8))
    run.step(1)
    run.amp.save(folder / "last")
    if rank == 0:
        with pytest.raises(RuntimeError, match="(?i)gloo"):
            run.step(1)


OWN = (
    gradients_are_reduced_once_for_each_update,
    other_ways_to_wrap_and_run_agree,
    the_wrapper_reduces_again_after_the_run,
    what_cannot_work_is_refused,
    fit_trains_replicas_and_saves_in_mid_window,
    a_changed_model_stays_the_same_on_every_replica,
    each_replica_has_its_own_masks,
    replicas_round_alike,
    the_survivor_gets_the_engines_error,
)
SCENARIOS = shared.SCENARIOS | {scenario.__name__: scenario for scenario in OWN}

if __name__ == "__main__":
    dist.init_parallel_env()
    shared.serve(WrappingKit(), dist.get_rank(), sys.argv[1], SCENARIOS)
    os._exit(0)  # The second replica dies here, with no farewell, while the first is in a step.
