"""Programs are really built, and hold the whole step."""

import itertools

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn, static

from ampbridge import AmpError, DynamicScale, MixedPrecision, Policy, SettingError, optim
from ampbridge_paddle.private import tracing
from ampbridge_paddle.testing import programs
from plugins.paddle.support import Run, fits_half, long_unless, normal

X, HUGE = normal(8, 4), np.full((8, 4), 3e4, "float32")
POLICY = Policy("float16", level="O2", loss_scale=DynamicScale(1024, growth_interval=2))


@pytest.fixture(params=programs.PROGRAM_MODES)
def program_mode(request):
    with programs.entered(request.param):
        yield request.param


def network():
    return nn.Sequential(
        nn.Linear(4, 4, nn.initializer.Constant(0.1)),
        nn.ReLU(),
        nn.Linear(4, 1, nn.initializer.Constant(0.5)),
    )


@pytest.mark.parametrize(
    ("program_mode", "own", "arithmetic"),
    [
        long_unless(case in (("static", True, "exact"), ("pir", False, "native")), *case)
        for case in itertools.product(programs.PROGRAM_MODES, [False, True], ["native", "exact"])
    ],
    indirect=["program_mode"],
)
def test_fetching_one_field_runs_the_whole_step(program_mode, own, arithmetic):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4), nn.ReLU(), nn.Linear(4, 3))
    optimizer = paddle.optimizer.AdamW(0.1) if own else optim.AdamW(0.1)
    amp = MixedPrecision(model, optimizer, Policy("bfloat16", arithmetic=arithmetic))
    x, y = static.data("x", [None, 4]), static.data("y", [None, 1], "int64")
    report = amp.step(lambda x, y: F.cross_entropy(model(x), y), x, y)
    with pytest.raises(AmpError, match="startup program"):
        amp.master_weights()
    executor = static.Executor()
    executor.run(static.default_startup_program())
    losses = [
        executor.run(feed={"x": X[:size], "y": np.arange(size)[:, None] % 3}, fetch_list=[report.loss])[0]
        for size in (8, 6, *[8] * 10)
    ]
    assert losses[-1] < losses[0] / 2
    assert amp.state_dict()["counter/updates"] == 12


def test_further_programs_share_the_state(program_mode):
    model = network()
    run = Run(
        program_mode, model, lambda x: paddle.mean(model(x)), Policy("float16", accumulate=4, loss_scale=8)
    )

    def evaluate(x):
        with run.amp.autocast():
            return {"y": model(x)}

    evaluation = programs.function(evaluate)
    table = programs.function(
        lambda x: {"values": run.amp.inspect_gradients(lambda: paddle.mean(model(x))).values}
    )
    run.step(X)
    before = evaluation(X)["y"]
    assert table(X)["values"].any()
    assert fits_half(before)
    assert not run.moved().any()
    assert programs.function(lambda: {"applied": run.amp.flush().applied})()["applied"]
    assert evaluation(X)["y"].mean() < before.mean()


def test_a_tensor_of_another_program_is_refused(program_mode):
    model, stray = network(), static.data("x", [8, 4])
    amp = MixedPrecision(model, optim.SGD(0.1), POLICY)
    with static.program_guard(static.Program()), pytest.raises(AmpError, match="another program"):
        amp.step(lambda: paddle.mean(model(stray)))


def test_a_model_of_another_mode_is_refused():
    model = network()
    amp = MixedPrecision(model, optim.SGD(0.1), POLICY)
    with pytest.raises(SettingError, match="program_guard"):
        amp.compile(model, "pir")
    with programs.entered("pir"):
        with pytest.raises(SettingError, match="another mode"):
            MixedPrecision(model, optim.SGD(0.1), POLICY)
        with pytest.raises(AmpError, match="set up in dygraph"):
            amp.step(model, static.data("x", [8, 4]))


def test_to_static_traces_once_and_holds_the_whole_step():
    model, traced, edited = network(), [], []

    def loss_fn(x):
        traced.append(paddle.in_dynamic_mode())
        return model(x).mean()

    amp = MixedPrecision(
        model, optim.SGD(0.01), POLICY, edit_gradients=lambda g: edited.append(paddle.in_dynamic_mode())
    )
    step = amp.compile(loss_fn)
    reports = [step(paddle.to_tensor(x)) for x in (X, X, HUGE, X)]
    assert [(bool(r.skipped), float(r.scale)) for r in reports] == [
        (False, 1024),
        (False, 2048),
        (True, 1024),
        (False, 1024),
    ]
    assert traced == edited == [False]


def test_to_static_follows_branches_and_the_models_mode():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0))

    def loss_fn(x):
        y = model(x).abs().mean()
        if x.sum() > 0:
            y = y + 100
        return y, {"name": "plain", "parts": [y]}

    step = MixedPrecision(model, optim.SGD(0.0), POLICY).compile(loss_fn)
    assert [float(step(paddle.full([2, 4], sign)).loss) for sign in (1.0, -1.0)] == [100, 0]
    model.eval()
    report = step(paddle.full([2, 4], -1.0))
    assert float(report.loss) == float(report.extras["parts"][0]) > 0
    assert report.extras["name"] == "plain"


class Branching(nn.Linear):
    def forward(self, x):
        if x.sum() > 0:
            x = x * 0
        return (x @ self.weight).sum()


def test_to_static_rewrites_a_layer_that_a_lambda_calls():
    model = Branching(4, 4, nn.initializer.Constant(1))
    step = MixedPrecision(model, optim.SGD(0.0), POLICY).compile(lambda x: model(x))
    assert [float(step(paddle.full([1, 4], sign)).loss) for sign in (1.0, -1.0)] == [0, -16]
    assert "forward" not in vars(model)


def test_to_static_traces_python_that_paddle_cannot_rewrite():
    model, traced = network(), []

    def loss_fn(x):
        for layer, _ in zip(model, range(3), strict=True):
            x = layer(x)
        traced.append(paddle.in_dynamic_mode())
        return x.mean()

    step = MixedPrecision(model, optim.SGD(0.01), POLICY).compile(loss_fn)
    assert all(bool(step(paddle.to_tensor(X)).applied) for _ in range(2))
    assert traced == [False]


def test_to_static_is_never_silently_eager():
    model, x = network(), paddle.to_tensor(X)
    amp = MixedPrecision(model, optim.SGD(0.1), POLICY)
    with pytest.raises(SettingError, match="full_graph"):
        amp.compile(model, full_graph=False)
    with pytest.raises(SettingError, match="one element"):
        amp.compile(model)(x)
    paddle.jit.enable_to_static(False)
    try:
        with pytest.raises(AmpError, match="no program was built"):
            amp.compile(lambda x: model(x).mean())(x)
    finally:
        paddle.jit.enable_to_static(True)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_users_own_to_static_is_refused(full_graph):
    model = network()
    amp = MixedPrecision(model, optim.SGD(0.1), POLICY)

    def step(x, *, weight=1.0):
        return amp.step(model, x, weight=weight).loss

    if full_graph and not tracing.converted(step).__kwdefaults__:
        pytest.skip("This Paddle drops the defaults of keywords, so it fails before it reaches the run.")
    with pytest.raises(AmpError, match=r"amp\.compile"):
        paddle.jit.to_static(step, full_graph=full_graph)(paddle.to_tensor(X))
    assert bool(amp.step(lambda x: model(x).mean(), paddle.to_tensor(X)).applied)


def test_keywords_and_a_chosen_optimizer(mode):
    models = [nn.Linear(4, 1), nn.Linear(4, 1)]
    optimizers = [paddle.optimizer.SGD(0.5, model.parameters()) for model in models]
    amp = MixedPrecision(models, optimizers, Policy("bfloat16"))
    if mode in programs.PROGRAM_MODES:
        static.Executor().run(static.default_startup_program())

    def loss_fn(x, *, factor, shift=None):
        return {"loss": paddle.mean(models[0](x) + models[1](x) + shift) * factor}

    step = amp.compile(loss_fn, mode)
    for optimizer, factor in zip(optimizers, (1.0, 4.0), strict=True):
        programs.function(
            lambda x, o=optimizer, f=factor: {"loss": step(x=x, factor=f, shift=x, optimizer=o).loss}
        )(X)
    assert [amp.master_weights()[name].item() for name in ("0.bias", "1.bias")] == [-0.5, -2]


def test_a_branch_on_a_keyword_is_rewritten():
    model = nn.Linear(4, 1)

    def loss_fn(x, flag):
        y = model(x).mean()
        if flag > 0:
            y = y * 2
        return y

    step = MixedPrecision(model, optim.SGD(1.0), Policy("bfloat16")).compile(loss_fn)
    for flag in (1.0, -1.0):
        step(paddle.to_tensor(X), flag=paddle.to_tensor(flag))
    assert model.bias.item() == -3


def test_each_weight_adds_few_operators_to_the_update():
    """An executor's time to prepare a program grows with the square of its length."""

    def length(layers):
        with programs.entered("pir"):
            model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(layers)])
            amp = MixedPrecision(model, optim.AdamW(), Policy("float32", clip_norm=1))
            amp.step(lambda x: model(x).mean(), static.data("x", [8, 4]))
            return len(static.default_main_program().global_block().ops)

    assert (length(6) - length(1)) / 10 <= 10  # Three declare its state, and two are the passes' own.


def test_a_compiled_loss_may_index_and_combine_a_tensor_that_it_captures():
    model, mask, x = paddle.nn.Linear(4, 4), paddle.to_tensor([1.0, 0.0, 2.0]), paddle.ones([3, 4])
    amp = MixedPrecision(model, optim.SGD(0), Policy("float16", loss_scale=1))

    def loss_fn(x):
        return (mask[:, None] * model(x) - (-mask / 2).astype("float32")[:, None] ** 2).mean()

    assert float(amp.compile(loss_fn)(x).loss) == float(amp.step(loss_fn, x).loss)
