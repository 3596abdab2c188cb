"""The step in functions and graphs."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import ampbridge
from plugins.tensorflow.helpers import assert_same, data, long, mlp, run, squares

X = data(5, 4)


def operations_in(graph):
    definition = graph.as_graph_def()
    return {n.op for n in [*definition.node, *(n for f in definition.library.function for n in f.node_def)]}


@pytest.mark.parametrize("jit", [False, True])
def test_a_users_function_holds_the_whole_step_and_returns_the_report(jit, caplog):
    model = mlp()
    amp = run(model, keras.optimizers.SGD(0.1), loss_scale=ampbridge.DynamicScale(64))

    def loss_fn(x):
        y = model(x)
        if tf.reduce_sum(x) < 20:  # AutoGraph must reach the loss function.
            y = y * 2
        return tf.reduce_mean(y**2), {"y": y}

    step = tf.function(lambda x: amp.step(loss_fn, x), jit_compile=jit)
    good, bad, after = step(X), step(X * np.nan), step(X)
    assert [bool(r.applied) for r in (good, bad, after)] == [True, False, True]
    assert float(after.loss) < float(good.loss)
    assert good.extras["y"].shape == (5, 3)
    assert good.overflowed == ()
    assert step.experimental_get_tracing_count() == 1
    found = operations_in(step.get_concrete_function(X).graph)
    assert {"MatMul", "IsFinite", "If", "AssignVariableOp"} <= found
    assert not {"PyFunc", "EagerPyFunc"} & found
    assert "AutoGraph could not" not in caplog.text


def own_function(amp, model, **options):
    return tf.function(lambda x: amp.step(squares(model), x).loss, **options)


def in_parts(amp, model):
    @tf.function
    def step(x):
        with tf.GradientTape() as tape, amp.autocast():
            loss = squares(model)(x)
        amp.backward(loss, tape=tape)
        amp.update()

    return step


def in_a_branch_of_a_loop(amp, model):
    inner = own_function(amp, model)
    inner(X)  # This trace is used again below.

    @tf.function
    def step(x):
        for index in tf.range(2):
            if index > 0:
                inner(x)

    return step


def own_train_step(amp, model):
    model.train_step = lambda batch: {"loss": amp.step(squares(model), batch[0]).loss}
    model.compile()
    return lambda x: model.train_on_batch(x, x)


@pytest.mark.parametrize(
    "make",
    [
        in_a_branch_of_a_loop,
        long(own_function),
        long(functools.partial(own_function, jit_compile=True)),
        long(in_parts),
        long(own_train_step),
    ],
)
def test_alarms_reach_a_users_function_that_returns_no_report(make, caplog):
    model = mlp()
    step = make(run(model, on_stuck="raise", stuck_after=3), model)
    for _ in range(10):
        step(X)
    for _ in range(3):
        step(X * np.nan)
    with pytest.raises(ampbridge.TrainingAborted, match="stuck"):
        list(map(step, [X * np.nan] * 5))
    assert "AutoGraph could not" not in caplog.text


@pytest.mark.parametrize("mode", [None, long("xla")])
def test_nothing_is_traced_again_for_another_scale_learning_rate_or_weight(mode):
    model, optimizer, traces = mlp(), ampbridge.optim.SGD(0.1), []

    def loss_fn(x):
        traces.append((tf.inside_function(), tf.__internal__.get_enclosing_xla_context() is not None))
        return squares(model)(x)

    step = run(model, optimizer, loss_scale=ampbridge.DynamicScale(4, growth_interval=1)).compile(
        loss_fn, mode
    )
    for weight, scale in ((1, 8), (2, 16), (0.5, 32)):
        optimizer.lr = 0.1 / scale
        report = step(X, weight=weight)
        assert (float(report.scale), float(report.lr)) == (scale, np.float32(0.1 / scale))
    assert traces == [(True, mode == "xla")]


def test_the_eager_update_is_one_trace():
    traces = []

    class Counted(ampbridge.optim.SGD):
        def formula(self, *arguments):
            traces.append(tf.inside_function())
            return super().formula(*arguments)

    model = mlp()
    amp = run(model, Counted(0.1), loss_scale=ampbridge.DynamicScale(4, growth_interval=1))
    assert all(amp.step(squares(model), X, weight=weight).applied for weight in (1, 2, 3))
    assert traces == [True]


def test_an_input_signature_gives_one_trace_for_all_batch_sizes():
    model, shapes = mlp(), []

    def loss_fn(x):
        shapes.append(x.shape.as_list())
        return squares(model)(x)

    step = run(model).compile(loss_fn, input_signature=[tf.TensorSpec((None, 4))])
    assert all(step(X[:size]).applied for size in (2, 5))
    assert shapes == [[None, 4]]


def test_a_whole_epoch_in_one_function():
    batches, ends = tf.data.Dataset.from_tensor_slices(data(3, 5, 4)), []
    for wrap in (lambda function: function, tf.function):
        model = mlp()
        amp = run(model, ampbridge.optim.SGD(0.1), level="O2", arithmetic="exact")

        def epoch(amp, loss_fn):
            for x in batches:
                amp.step(loss_fn, x)

        wrap(epoch)(amp, squares(model))
        ends.append(amp.master_weights())
    assert_same(*ends)


@pytest.mark.parametrize("field", ["loss", "extras", *map(long, ["scale", "applied", "overflowed"])])
def test_fetching_any_field_of_a_v1_report_runs_the_step_once(field):
    with tf.Graph().as_default() as graph:
        model, optimizer = tf.Module(), keras.optimizers.SGD(0.25)
        model.w = tf.Variable(1.0)
        amp, x = run(model, optimizer), tf.compat.v1.placeholder(tf.float32, ())
        report = amp.step(lambda: (model.w * x, x + 1))
        start = tf.compat.v1.global_variables_initializer()
        graph.finalize()
        with pytest.raises(ampbridge.AmpError, match="session"):
            amp.master_weights()
        with tf.compat.v1.Session() as session:
            with pytest.raises(ampbridge.AmpError, match="global_variables_initializer"):
                amp.master_weights()
            session.run(start)
            state = amp.state_dict()
            session.run(getattr(report, field), {x: 1})
            assert amp.master_weights() == {"w": 0.75}
            amp.load_state_dict(state)
            assert amp.master_weights() == {"w": 1}


def test_what_cannot_work_in_a_v1_graph_is_refused():
    outside, optimizer = mlp(), keras.optimizers.SGD()
    with tf.Graph().as_default():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
        for pair in ((outside, None), (model, optimizer)):
            with pytest.raises(ampbridge.SettingError, match="another graph"):
                run(*pair)
        amp = run(model)
        with tf.GradientTape() as tape, amp.autocast():
            loss = squares(model)(tf.ones((1, 4)))
        with pytest.raises(ampbridge.AmpError, match=r"Use amp\.step"):
            amp.backward(loss, tape=tape)


@pytest.mark.parametrize(
    ("mode", "options", "cause"),
    [
        ("compile", {}, "modes are"),
        ("v1", {}, "needs a v1 graph"),
        ("graph", {"jit_compile": True}, "mode='xla'"),
    ],
)
def test_a_wrong_mode_or_option_is_refused(mode, options, cause):
    model = mlp()
    with pytest.raises(ampbridge.SettingError, match=cause):
        run(model).compile(squares(model), mode, **options)
