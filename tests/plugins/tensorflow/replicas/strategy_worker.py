"""Replicas, which need a process of their own because devices are fixed when TensorFlow starts.

`strategy_worker.py mirrored FOLDER` holds two. `strategy_worker.py workers FOLDER` is one of the two in TF_CONFIG.
"""

import contextlib
import io
import itertools
import os
import re
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from pytest import approx

import ampbridge_tensorflow
import replica_scenarios as shared
from ampbridge import AmpError, DynamicScale, MixedPrecision, Policy, optim
from ampbridge.conformance.harness import assert_same_state
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.testing.kit import TensorFlowKit
from plugins.tensorflow.dropout import masks


class ScopedKit(TensorFlowKit):
    """Only the model and the optimizer are made in the scope."""

    def __init__(self, mode, strategy):
        super().__init__(mode)
        self.strategy = strategy

    def weights(self, *args):
        with self.strategy.scope():
            return super().weights(*args)

    def network(self, state):
        with self.strategy.scope():
            return super().network(state)

    def optimizer(self, *args):
        with self.strategy.scope():
            return super().optimizer(*args)


def split(strategy, values):
    """One value for each replica."""
    return strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(values[context.replica_id_in_sync_group], tf.float32)
    )


def pairs(strategy, data):
    return [
        tuple(split(strategy, parts) for parts in zip(*data[i : i + 2], strict=True))
        for i in range(0, len(data), 2)
    ]


def assert_copies_agree(model):
    for weight in model.trainable_weights:
        np.testing.assert_array_equal(*weight.value.values)


def stepper(way, strategy, amp, loss_fn):
    def inside(*batch):
        return strategy.run(lambda *part: amp.step(loss_fn, *part), args=batch)

    def parts(*part):
        with tf.GradientTape() as tape, amp.autocast():
            loss = loss_fn(*part)
        amp.backward(loss, tape=tape)
        return amp.update()

    return {
        "inside": lambda: inside,
        "inside a function": lambda: tf.function(inside),
        "outside": lambda: lambda *batch: amp.step(loss_fn, *batch),
        "compiled": lambda: amp.compile(loss_fn),
        "parts": lambda: lambda *batch: strategy.run(parts, args=batch),
    }[way]()


# Both strategies


def gradients_cross_once_a_window(harness, rank, folder):
    strategy = harness.kit.strategy
    crossings, reduce = tf.Variable(0, dtype=tf.int64), strategy.extended.batch_reduce_to

    def counting(operation, values, *rest):
        crossings.assign_add(sum(strategy.experimental_local_results(v)[0].shape == (3,) for v, _ in values))
        return reduce(operation, values, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strategy.extended, "batch_reduce_to", counting)
        for every, mode, expected in (("window", "graph", 2), ("window", "eager", 2), ("step", "eager", 6)):
            policy = Policy("float16", loss_scale=8, accumulate=3, reduce_every=every)
            run = harness.dictated(policy, harness.native("sgd"), {"w": [1, 1, 1]})
            step = run.amp.compile(run.loss_fn, mode)
            crossings.assign(0)
            for _ in range(6):
                step(tf.zeros(()), split(strategy, [[1, 2, 3], [3, 2, 1]]))
            assert (int(crossings), run["w"]) == (expected, approx([0.6] * 3))


def gradients_are_reduced_in_half(harness, rank, folder):
    for dtype, big, rounded in (("float16", 40000, 1 + 2**-10), ("bfloat16", 2.0**100, 1 + 2**-7)):
        run = harness.dictated(Policy(dtype, loss_scale=1, reduce_in_half=True), optim.SGD(0))
        for gradients, mean in (([big, big], big), ([rounded + 2**-13] * 2, rounded), ([1, 4], 2.5)):
            report = run.amp.step(run.loss_fn, tf.zeros(()), split(harness.kit.strategy, gradients))
            assert float(report.grad_norm) == mean


def xla_is_refused(harness, rank, folder):
    run = harness.dictated(Policy("float16"))
    with pytest.raises(AmpError, match="XLA cannot"):
        run.amp.compile(run.loss_fn, "xla")
    with pytest.raises(AmpError, match="XLA cannot"):
        tf.function(
            lambda: run.amp.step(run.loss_fn, tf.zeros(()), tf.ones(1)), jit_compile=True, autograph=False
        )()


def each_replica_has_its_own_dropout_masks(harness, rank, folder):
    strategy = harness.kit.strategy
    with strategy.scope():
        model = masks.Gain((32,), keras.layers.Dropout(0.5))
    amp = MixedPrecision(model, optim.SGD(1), masks.policy())
    block = tf.recompute_grad(lambda x: model.parts[0](x, training=True))
    local = range(rank, rank + len(strategy.extended.worker_devices))

    def loss_fn(x):
        return tf.reduce_sum(block(model.w * x))

    with amp.autocast():
        outputs = strategy.experimental_local_results(strategy.run(block, args=(tf.ones(32),)))
    np.testing.assert_array_equal(outputs, [2 * masks.mask((32,), 1, 0, replica=r) for r in local])
    expected = np.ones(32)
    for step, way in enumerate(("outside", "compiled", "parts"), 2):
        stepper(way, strategy, amp, loss_fn)(tf.ones(32))
        expected -= sum(masks.mask((32,), step, 0, replica=replica) for replica in (0, 1))
        np.testing.assert_array_equal(amp.master_weights()["w"], expected)


# Two workers


def each_worker_resumes_its_own_part_of_a_window(harness, rank, folder):
    policy = Policy("float16", loss_scale=8, accumulate=2)
    run, resumed = harness.dictated(policy), harness.dictated(policy)
    run.step([1, 5][rank])
    run.amp.save(folder / "own_parts")
    resumed.amp.load(folder / "own_parts")
    assert [each.step([2, 4][rank]).grad_norm for each in (run, resumed)] == [3, 3]
    assert_same_state(resumed.amp.state_dict(), run.amp.state_dict())


def the_example_learns(harness, rank, folder):
    output = io.StringIO()
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(output):
        patch.setattr(
            tf.distribute, "MultiWorkerMirroredStrategy", lambda: harness.kit.strategy
        )  # One a process.
        example = runpy.run_path(str(Path(__file__).parents[4] / "examples" / "replicas_tensorflow.py"))
    losses = [float(loss) for loss in re.findall(r"  loss (\S+)", output.getvalue())]
    assert losses == [] if rank else losses[-1] < losses[0] / 2
    return [weight.tolist() for weight in example["amp"].master_weights().values()]


def the_survivor_gets_the_engines_error(harness, rank, folder):
    run = harness.dictated(Policy("float16", loss_scale=8))
    run.step(1)
    run.amp.save(folder / "last")
    if rank == 0:
        with pytest.raises(tf.errors.OpError):
            run.step(1)


# Two devices


def every_way_of_calling_equals_one_process_bit_for_bit(harness, rank, folder):
    strategy, wanted = harness.kit.strategy, shared.expected(folder)
    run = harness.network(shared.policy_for(2), optim.AdamW(0.01), seed=1)
    run.amp.load(folder / "from_one")
    ways = ("inside", "inside a function", "outside", "compiled", "parts")
    steps = itertools.cycle([stepper(way, strategy, run.amp, run.loss_fn) for way in ways])
    reports = [next(steps)(*batch) for batch in pairs(strategy, shared.DATA[24:])]
    found = [[bool(r.skipped), float(r.scale), str(float(r.grad_norm))] for r in reports]
    assert (found, shared.masters(run)) == (wanted["windows"], wanted["masters"])
    assert_copies_agree(run.model)


def a_keras_optimizer_accumulates_and_resumes_in_mid_window(harness, rank, folder):
    policy, data = shared.policy_for(2, 3, arithmetic="native"), pairs(harness.kit.strategy, shared.DATA)
    run, resumed = (harness.network(policy, harness.native("momentum"), seed=seed) for seed in (0, 1))
    step = stepper("compiled", harness.kit.strategy, run.amp, run.loss_fn)
    for index, batch in enumerate(data):
        step(*batch)
        if index == 19:
            run.amp.save(folder / "mid_window")
    for ours, theirs in zip(shared.masters(run), shared.expected(folder)["native"]["masters"], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=2.0**-11)
    assert_copies_agree(run.model)
    resumed.amp.load(folder / "mid_window")
    for batch in data[20:]:
        resumed.amp.step(resumed.loss_fn, *batch)
    for ours, theirs in zip(shared.masters(run), shared.masters(resumed), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


def a_fault_on_the_second_device_is_everyones(harness, rank, folder):
    strategy = harness.kit.strategy
    for level, optimizer in (("O1", None), ("O2", harness.native("adamw"))):
        run = harness.dictated(Policy("float16", level=level, loss_scale=DynamicScale(1024)), optimizer)
        before = run.amp.state_dict()
        step = stepper("inside", strategy, run.amp, run.loss_fn)
        reports = strategy.experimental_local_results(step(split(strategy, [0, 3e38]), tf.ones(1)))
        assert [(bool(r.skipped), float(r.scale), r.overflowed) for r in reports] == [
            (True, 512, ("trap",))
        ] * 2
        assert_same_state(run.amp.state_dict(), before, ignoring=("scale/", "counter/"))
        assert_copies_agree(run.model)


def weights_count_across_devices_and_a_short_window_is_flushed(harness, rank, folder):
    strategy = harness.kit.strategy
    for mode in ("eager", "graph"):
        run = harness.dictated(Policy("float16", loss_scale=8, accumulate=3))
        step = run.amp.compile(run.loss_fn, mode)
        assert float(step(tf.zeros(()), split(strategy, [4, 0]), weight=split(strategy, [1, 3])).loss) == 1
        assert (
            float(step(tf.zeros(()), split(strategy, [3, np.nan]), weight=split(strategy, [4, 0])).loss) == 3
        )
        assert float(run.amp.flush().grad_norm) == 2
        assert run["w"] == approx(0.8)


def dense(strategy, dtype=None):
    with strategy.scope():
        start = keras.initializers.Constant(1 + 2**-12)
        layer = keras.layers.Dense(1, use_bias=False, kernel_initializer=start, dtype=dtype)
        return keras.Sequential([keras.Input((1,)), layer])


def the_frameworks_losses_are_divided_among_replicas_once(harness, rank, folder):
    strategy = harness.kit.strategy
    model = dense(strategy)
    amp = MixedPrecision(model, optim.SGD(0), Policy("float16", loss_scale=1))
    for loss_fn in (
        lambda x: keras.losses.MeanAbsoluteError()(tf.zeros_like(x), model(x)),
        lambda x: tf.nn.compute_average_loss(model(x), global_batch_size=2),
    ):
        report = amp.step(loss_fn, split(strategy, [[[1]], [[3]]]))
        assert (float(report.loss), float(report.grad_norm)) == (2, 2)


def autocast_reaches_the_replicas_threads(harness, rank, folder):
    strategy = harness.kit.strategy
    model = dense(strategy)
    amp = MixedPrecision(model, optim.SGD(), Policy("float16"))
    with amp.autocast():
        outputs = strategy.run(model, args=(tf.ones((1, 1)),))
    assert [output.numpy().item() for output in outputs.values] == [1, 1]


def gradients_can_be_inspected(harness, rank, folder):
    run = harness.dictated(Policy("float16", loss_scale=1), weights={"inspected": 1})
    assert "inspected" in str(run.amp.inspect_gradients(run.loss_fn, tf.zeros(()), tf.ones(1)))


def a_large_weight_pinned_to_another_device_trains(harness, rank, folder):
    """With no strategy. XLA could not reach it."""
    for optimizer in (optim.SGD(0.25), keras.optimizers.SGD(0.25)):
        module = tf.Module()
        with tf.device("CPU:1"):
            module.w = tf.Variable(tf.ones(devices.LARGE))
        amp = MixedPrecision(module, optimizer, Policy("float16", loss_scale=8))
        amp.step(lambda module=module: tf.reduce_sum(module.w))
        np.testing.assert_array_equal(module.w, 0.75)


def a_half_model_and_a_plain_module_train(harness, rank, folder):
    strategy = harness.kit.strategy
    with strategy.scope():
        model, module = dense(strategy, "float16"), tf.Module()
        module.w = tf.Variable(1.0)
        module.seen = tf.Variable(0.0, trainable=False, aggregation=tf.VariableAggregation.MEAN)
        policy = Policy("float16", level="O2", loss_scale=1, arithmetic="exact")
        amp = MixedPrecision([model, module], keras.optimizers.SGD(0.1, 0.9), policy)

    def loss_fn(x):
        module.seen.assign(tf.reduce_sum(x))
        return tf.reduce_sum(model(x) + module.w * x)

    amp.step(loss_fn, split(strategy, [[[1]], [[3]]]))
    assert [value.item() for value in amp.master_weights().values()] == approx([0.8, 0.8])
    assert [float(copy) for copy in module.seen.values] == [2, 2]
    assert_copies_agree(model)


def replicas_round_alike_and_as_one_device_does(harness, rank, folder):
    """The kernel is large enough for the fused update, and the bias is not. Both replicas get the whole batch."""
    cases = [("stochastic", "eager"), ("stochastic", "graph"), ("kahan", "graph")]
    for rounding, mode in cases if os.environ.get("AMPBRIDGE_THOROUGH") else cases[:1]:
        found, x = [], tf.constant(np.linspace(-1, 1, 512, dtype="float32").reshape(2, 256))
        policy = Policy("bfloat16", level="O2", master_weights=False, rounding=rounding, fp8="rowwise")
        for strategy in (harness.kit.strategy, tf.distribute.get_strategy()):
            with strategy.scope():
                model = keras.layers.Dense(256, kernel_initializer="ones", bias_initializer="ones")
                model.build(x.shape)
            amp = MixedPrecision(model, optim.AdamW(3e-3, moments="bfloat16"), policy)
            step = amp.compile(lambda x, model=model: tf.reduce_sum(model(x)), mode)
            assert all(step(x).applied for _ in range(2))
            if not found:
                assert_copies_agree(model)
            found.append(amp.master_weights())
        for name, values in found[0].items():
            assert (values != 1).any()
            np.testing.assert_array_equal(values, found[1][name])


def what_was_made_outside_the_scope_is_refused(harness, rank, folder):
    strategy, policy = harness.kit.strategy, Policy("float16")
    with pytest.raises(AmpError, match="SGD and the model must be made in the same"):
        MixedPrecision(dense(strategy), keras.optimizers.SGD(), policy)
    model = dense(tf.distribute.get_strategy())
    amp = MixedPrecision(model, optim.SGD(), policy)
    with pytest.raises(AmpError, match="not built under this MirroredStrategy"):
        strategy.run(lambda: amp.step(lambda: model(tf.ones((1, 1)))))


def fit_on_two_devices_equals_fit_on_one(harness, rank, folder):
    x = np.linspace(-1, 1, 9, dtype="float32")[:, None]
    found = []
    for strategy in (harness.kit.strategy, tf.distribute.get_strategy()):
        model = dense(strategy)
        ampbridge_tensorflow.compile(model, Policy("float32"), "sgd", loss="mse", metrics=["mae"])
        logs = model.fit(x, 3 * x, batch_size=4, epochs=2, shuffle=False, verbose=0).history
        found.append([*logs["loss"], *logs["mae"], *logs["skipped_steps"], model.get_weights()[0].item()])
    assert found[0] == approx(found[1], rel=1e-5)


def by_name(*scenarios):
    return {play.__name__: play for play in scenarios}


BOTH = by_name(
    gradients_cross_once_a_window,
    gradients_are_reduced_in_half,
    xla_is_refused,
    each_replica_has_its_own_dropout_masks,
)
SCENARIOS = {
    "workers": shared.SCENARIOS
    | BOTH
    | by_name(
        each_worker_resumes_its_own_part_of_a_window, the_example_learns, the_survivor_gets_the_engines_error
    ),
    "mirrored": BOTH
    | by_name(
        every_way_of_calling_equals_one_process_bit_for_bit,
        a_keras_optimizer_accumulates_and_resumes_in_mid_window,
        a_fault_on_the_second_device_is_everyones,
        weights_count_across_devices_and_a_short_window_is_flushed,
        the_frameworks_losses_are_divided_among_replicas_once,
        autocast_reaches_the_replicas_threads,
        gradients_can_be_inspected,
        a_half_model_and_a_plain_module_train,
        replicas_round_alike_and_as_one_device_does,
        a_large_weight_pinned_to_another_device_trains,
        what_was_made_outside_the_scope_is_refused,
        fit_on_two_devices_equals_fit_on_one,
    ),
}
if not os.environ.get("AMPBRIDGE_THOROUGH"):
    SCENARIOS["mirrored"] = dict(list(SCENARIOS["mirrored"].items())[::2])

if __name__ == "__main__":
    engine, folder = sys.argv[1:]
    tf.config.set_visible_devices([], "GPU")
    if engine == "mirrored":
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        strategy, rank = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), 0
    else:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        rank = strategy.cluster_resolver.task_id
    shared.serve(ScopedKit("eager", strategy), rank, folder, SCENARIOS[engine])
    os._exit(0)  # The second worker dies here, without shutting down, while the first is in a step.
