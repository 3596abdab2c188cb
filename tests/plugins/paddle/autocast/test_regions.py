"""A model's own `paddle.amp.auto_cast` is obeyed inside a run."""

import threading

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.amp import auto_cast
from paddle.distributed.fleet.utils import recompute

from ampbridge import MixedPrecision, Policy, SettingError, optim
from ampbridge.backend import round_array
from ampbridge_paddle.testing import programs
from plugins.paddle.support import Run, cases, fits_half, in_modes, long_unless, needs, normal

X = normal(4, 4)
arithmetics = pytest.mark.parametrize("arithmetic", ["native", "exact"])


def holding(values, dtype="float16", **settings):
    values = np.array(values, "float32")
    model = nn.Linear(*values.shape, nn.initializer.Assign(values), False)
    return model, MixedPrecision(model, optim.SGD(0.1), Policy(dtype, level="O2", **settings))


@auto_cast(enable=False)
def decorated(model, x):
    return model(x)


def within(guard):
    def call(model, x):
        with guard():
            return model(x)

    return call


ISLANDS = {
    "auto_cast": within(lambda: auto_cast(enable=False)),
    "amp_guard": within(lambda: paddle.amp.amp_guard(False)),
    "autocast": within(lambda: paddle.autocast("cpu", enabled=False)),
    "O0": within(lambda: auto_cast(level="O0")),
    "if enabled": within(lambda: auto_cast(enable=not paddle.is_autocast_enabled())),
    "decorator": decorated,
}
ISLAND_CASES = cases(ISLANDS, {"autocast": needs("autocast"), "if enabled": needs("is_autocast_enabled")})


@arithmetics
@pytest.mark.parametrize("name", ISLAND_CASES)
def test_an_island_is_float32_and_sees_the_master(name, arithmetic):
    model, amp = holding([[600, 1.0001, 1.0003]], arithmetic=arithmetic)
    with amp.autocast():
        before, inside, after = (
            call(model, paddle.to_tensor([[600.0]]))
            for call in (nn.Linear.__call__, ISLANDS[name], nn.Linear.__call__)
        )
    np.testing.assert_allclose(inside.numpy(), [[360000, 600.06, 600.18]], rtol=2e-7)
    assert before.tolist() == after.tolist() == [[np.inf, 600, 600]]


@arithmetics
def test_a_view_from_outside_an_island_reads_as_the_master_inside_it(arithmetic):
    model, amp = holding([[1.0001, 1.0003]], arithmetic=arithmetic)
    with amp.autocast():
        view = model.weight.T
        with auto_cast(enable=False):
            np.testing.assert_array_equal((view * 1).numpy(), model.weight.numpy().T)
        assert (view * 1).tolist() == [[1], [1]]


@pytest.mark.parametrize(
    ("graph", "arithmetic"),
    [*in_modes(["native", "exact"]), long_unless(True, "to_static", "native")],
)
def test_regions_train_in_every_mode(graph, arithmetic):
    with programs.entered(graph):
        model = nn.Linear(4, 4)

        def loss_fn(x):
            with auto_cast(enable=False):
                island = model(x)
                with auto_cast(dtype="bfloat16"):
                    nested = model(x * 1e5)
            shown = {"island": island, "nested": nested, "decorated": decorated(model, x), "plain": model(x)}
            return paddle.mean(island * island), shown

        run = Run(
            graph, model, loss_fn, Policy("float16", level="O2", arithmetic=arithmetic, loss_scale=2**20)
        )
        report, moved = run.step(X), run.moved()
    w, b = (value.astype(float) for value in run.start.values())
    y = X @ w + b
    np.testing.assert_allclose([report["island"], report["decorated"]], [y, y], atol=1e-6)
    np.testing.assert_allclose(moved, -0.1 / 8 * np.append(X.T @ y, y.sum(0)), atol=1e-7)
    x, w, b = (
        round_array(np.float32(value), "bfloat16").astype(float) for value in (X * np.float32(1e5), w, b)
    )
    np.testing.assert_array_equal(report["nested"], round_array(np.float32(x @ w + b), "bfloat16"))
    assert fits_half(report["plain"])


def test_a_models_own_lists_are_obeyed():
    model, amp = holding(X)
    with amp.autocast(), auto_cast(custom_black_list={"matmul_v2"}, custom_white_list={"exp"}):
        x = paddle.to_tensor(X)
        found = [fits_half(y.numpy()) for y in (model(x), x @ x, x.exp(), x.sin())]
    assert found == [False, False, True, False]


@needs("is_autocast_enabled")
def test_a_model_can_ask_what_is_in_force():
    with holding(X, "bfloat16")[1].autocast():
        assert (paddle.is_autocast_enabled(), paddle.get_autocast_dtype()) == (True, "bfloat16")
        with pytest.raises(SettingError, match="float32"), auto_cast(dtype="float32"):
            pass
    assert not paddle.is_autocast_enabled()


class Recomputed(paddle.autograd.PyLayer):
    """Recomputation as libraries write it: the backward pass restores what Paddle's tracer said."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        x = ctx.x.detach()
        x.stop_gradient = False
        with paddle.enable_grad(), auto_cast(False, custom_white_list=[], custom_black_list=[]):
            y = ctx.block(x)
        y.backward(gradient)
        return x.grad


@pytest.mark.parametrize("through", [recompute, Recomputed.apply])
def test_a_recomputed_block_keeps_its_regions(through):
    def moved(through):
        layers = nn.LayerList(nn.Linear(4, 4) for _ in range(3))

        def block(x):
            return decorated(layers[2], paddle.tanh(layers[1](x)))

        run = Run("dygraph", layers, lambda x: paddle.mean(through(block, layers[0](x)) ** 2))
        run.step(X)
        return run.moved()

    np.testing.assert_array_equal(moved(through), moved(lambda block, x: block(x)))


def test_another_thread_gets_paddles_own_auto_cast():
    model, amp = holding(X)
    inside, done, seen = threading.Event(), threading.Event(), []

    def other():
        with auto_cast(enable=False):
            seen.append(paddle.amp.amp_guard.__wrapped__.__globals__["amp_state"]()["enable"])
            inside.set()
            done.wait(10)

    with amp.autocast():
        (thread := threading.Thread(target=other)).start()
        inside.wait(10)
        seen.append(fits_half(model(paddle.to_tensor(X)).numpy()))
        done.set()
        thread.join()
    assert seen == [False, True]
