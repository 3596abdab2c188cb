"""ampbridge_paddle.Model on Paddle's own `fit`, beside a hand-written loop."""

import doctest
import re

import numpy as np
import paddle
import pytest
from paddle import callbacks, nn

import ampbridge_paddle
from ampbridge import AmpError, DynamicScale, MixedPrecision, Policy, SettingError, TrainingAborted, optim
from ampbridge_paddle.integrations import hapi
from plugins.paddle.support import long_unless, normal

X = normal(40, 6)
X[9] *= 1e6  # The second batch is not finite in the forward pass.
Y = X[:, :3].argmax(-1)[:, None]
TRAIN, VALID = (paddle.io.TensorDataset([X[part], Y[part]]) for part in (slice(40), slice(16, 40)))
FIT = {"batch_size": 8, "shuffle": False, "verbose": 0}


def policy(**settings):
    return Policy("float16", loss_scale=DynamicScale(2**19, growth_interval=3), clip_norm=1, **settings)


def network(seed=0):
    paddle.seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))


def optimizer(kind, net):
    if kind == "neutral":
        return optim.AdamW(0.05), optim.WarmupCosine(2, 30)
    scheduler = paddle.optimizer.lr.ExponentialDecay(0.05, 0.9)
    return paddle.optimizer.AdamW(scheduler, parameters=net.parameters()), scheduler


def prepared(kind="neutral", seed=0, *, passed=True, **settings):
    model = ampbridge_paddle.Model(network(seed))
    rule, scheduler = optimizer(kind, model.network)
    scheduling = {"scheduler": scheduler} if passed else {}
    model.prepare(
        rule, nn.CrossEntropyLoss(), paddle.metric.Accuracy(), policy=policy(**settings), **scheduling
    )
    return model, scheduler


class History(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.rows = []

    def on_train_batch_end(self, step, logs=None):
        self.rows.append((logs["loss"][0], logs["scale"], logs["skipped"]))


def plain_loop(kind, epochs, *, flush=False, **settings):
    net, rows, skipped = network(), [], 0
    rule, scheduler = optimizer(kind, net)
    amp = MixedPrecision(net, rule, policy(**settings), scheduler=scheduler)
    for start in list(range(0, 40, 8)) * epochs:
        x, y = (paddle.to_tensor(data[start : start + 8]) for data in (X, Y))
        report = amp.step(lambda x, y: nn.functional.cross_entropy(net(x), y), x, y)
        report = amp.flush() if flush and start == 32 else report
        skipped += bool(report.skipped)
        rows.append((float(report.loss), float(report.scale), skipped))
    return rows, amp


SCHEDULING = [("neutral", True), ("own", True), ("own", False)]
ACCUMULATION = [({}, 1), ({"level": "O2", "arithmetic": "exact", "accumulate": 2}, 1), ({"accumulate": 2}, 2)]


@pytest.mark.parametrize(
    ("kind", "passed", "settings", "batches"),
    [
        long_unless(row == column, *scheduling, *accumulation)
        for row, scheduling in enumerate(SCHEDULING)
        for column, accumulation in enumerate(ACCUMULATION)
    ],
)
def test_fit_equals_a_hand_written_loop(kind, passed, settings, batches):
    (model, _), history = prepared(kind, passed=passed, **settings), History()
    model.fit(TRAIN, VALID, epochs=4, callbacks=history, accumulate_grad_batches=batches, **FIT)
    rows, amp = plain_loop(kind, 4, flush=batches > 1, **settings)
    np.testing.assert_array_equal(history.rows, rows)
    assert len({scale for _, scale, _ in rows}) > 1
    np.testing.assert_equal(model.amp.master_weights(), amp.master_weights())
    assert not np.array_equal(amp.master_weights()["0.weight"], network()[0].weight)


def test_fit_takes_fp8_and_a_rounding():
    settings = {"level": "O2", "master_weights": False, "rounding": "kahan", "fp8": "rowwise"}
    model, _ = prepared(**settings)
    model.fit(TRAIN, epochs=2, **FIT)
    weights = model.amp.master_weights()
    np.testing.assert_equal(weights, plain_loop("neutral", 2, **settings)[1].master_weights())
    assert (
        weights["0.weight"]
        != plain_loop("neutral", 2, **settings | {"fp8": None})[1].master_weights()["0.weight"]
    ).any()


def test_it_learns_logs_evaluates_and_predicts(capsys):
    model, _ = prepared()
    model.fit(TRAIN, epochs=8, **{**FIT, "verbose": 2})
    assert re.search(r"loss: .* - acc: .* - scale: .* - skipped: ", capsys.readouterr().out)
    logs = model.evaluate(VALID, batch_size=8, verbose=0)
    assert logs["acc"] > 0.8
    assert "scale" not in logs
    (scores,) = model.predict_batch([X[16:]])
    np.testing.assert_array_equal(scores, scores.astype(np.float16))
    model.amp.export()
    np.testing.assert_array_equal(model.predict_batch([X[16:]])[0], model.network(paddle.to_tensor(X[16:])))


def test_a_schedule_by_epoch_is_left_to_its_callback():
    model, scheduler = prepared("own", passed=False)
    model.fit(TRAIN, epochs=2, callbacks=[callbacks.LRScheduler(False, True)], **FIT)
    assert scheduler.last_epoch == 2


def test_callbacks_lower_a_neutral_learning_rate_and_stop_early():
    model, rule = ampbridge_paddle.Model(network()), optim.SGD(0.1)
    model.prepare(rule, nn.CrossEntropyLoss(), policy=policy())
    lower = callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=9, verbose=0)
    stop = callbacks.EarlyStopping(patience=3, min_delta=9, verbose=0)
    model.fit(TRAIN, VALID, epochs=9, callbacks=[lower, stop], **FIT)
    assert (rule.lr, float(model.report.lr)) == pytest.approx((0.0125, 0.025))


@pytest.mark.parametrize("kind", ["neutral", "own"])
def test_a_checkpoint_of_fit_resumes_with_the_same_bits(kind, tmp_path):
    (first, _), (second, _) = (
        prepared(kind, seed, passed=kind == "neutral", accumulate=2) for seed in (0, 1)
    )
    first.fit(TRAIN, epochs=6, save_dir=str(tmp_path / "new"), **FIT)
    second.load(str(tmp_path / "new" / "2"))
    second.fit(TRAIN, epochs=3, **FIT)
    np.testing.assert_equal(second.amp.master_weights(), first.amp.master_weights())
    with pytest.raises(SettingError, match="Paddle's own files"):
        second.load(str(tmp_path / "new" / "2"), reset_optimizer=True)
    plain = paddle.Model(network(2))
    plain.load(str(tmp_path / "new" / "final"))
    np.testing.assert_array_equal(plain.network[0].weight, first.network[0].weight)


def test_it_saves_a_model_for_inference(tmp_path):
    model, _ = prepared()
    model.train_batch([X[:8]], [Y[:8]])
    model.save(tmp_path / "served", training=False)
    x = paddle.to_tensor(X[:8])
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "served"))(x), model.network(x), rtol=1e-5)


def test_nothing_is_applied_twice():
    model, loss = ampbridge_paddle.Model(network()), nn.CrossEntropyLoss()
    clipping = paddle.optimizer.SGD(parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1))
    with pytest.raises(SettingError, match="needs a policy"):
        model.prepare(optim.SGD(), loss)
    with pytest.raises(SettingError, match="amp_configs"):
        model.prepare(optim.SGD(), loss, amp_configs="O1", policy=policy())
    with pytest.raises(SettingError, match="grad_clip"):
        model.prepare(clipping, loss, policy=policy())
    with pytest.raises(AmpError, match="Call prepare"):
        model.fit(TRAIN)
    model, _ = prepared("own")
    with pytest.raises(SettingError, match="accumulate_grad_batches is 2, and the policy's accumulate is 1"):
        model.fit(TRAIN, accumulate_grad_batches=2)
    with pytest.raises(SettingError, match="update=False"):
        model.train_batch([X], [Y], update=False)
    with pytest.raises(SettingError, match="advance twice"):
        model.fit(TRAIN, callbacks=callbacks.LRScheduler(False, True))


def test_the_docstrings_example_runs():
    results = doctest.testmod(hapi)
    assert results.attempted
    assert not results.failed


def test_an_alarm_stops_fit():
    model, _ = prepared(stuck_after=3, on_stuck="raise")
    with pytest.raises(TrainingAborted):
        model.fit(paddle.io.TensorDataset([X * np.nan, Y]), **FIT)


@pytest.mark.parametrize("kind", ["neutral", "own"])
def test_a_callback_may_unfreeze_and_replace_layers(kind):
    model, _ = prepared(kind)
    model.network[0].weight.stop_gradient, seen = True, []

    class Finetuning(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if not epoch:
                model.network[0].weight.stop_gradient = False
                model.network[2] = nn.Linear(16, 3)
            seen.append([model.network[index].weight.numpy() for index in (0, 2)])

    model.fit(VALID, epochs=3, callbacks=[Finetuning()], **FIT)
    np.testing.assert_array_equal(seen[0][0], network()[0].weight.numpy())
    assert all(abs(last - first).max() > 0.01 for first, last in zip(seen[0], seen[-1], strict=True))
