"""Float32 adapters on a frozen half base."""

import numpy as np
import paddle
import pytest
from paddle import nn

from ampbridge import MixedPrecision, Policy, SettingError, optim
from ampbridge.backend import round_array
from ampbridge_paddle.state import to_numpy
from plugins.paddle.support import allocated, long_unless, normal

X = normal(8, 4)


class Adapted(nn.Layer):
    def __init__(self, dtype, stored, seed, width=4):
        super().__init__()
        values = [round_array(normal(*shape, seed=seed) / 2, dtype) for shape in ((width, width), (width,))]
        self.base = nn.Linear(width, width, *map(nn.initializer.Assign, values)).to(dtype=stored)
        self.base.weight.stop_gradient = self.base.bias.stop_gradient = True
        self.down, self.up = (
            nn.Linear(*shape, nn.initializer.Assign(normal(*shape, seed=seed)), False)
            for shape in ((width, 2), (2, width))
        )

    def forward(self, x):
        return paddle.tanh(self.base(x) + x @ self.base.weight + 0.1 * self.up(self.down(x)))


@pytest.mark.parametrize(
    ("how", "base", "dtype", "level", "arithmetic"),
    [
        long_unless(how == "dygraph" or case == ("bfloat16", "bfloat16", "O1", "native"), how, *case)
        for how in ("dygraph", "to_static")
        for case in [
            ("bfloat16", "bfloat16", "O1", "native"),
            ("float16", "float16", "O2", "native"),
            ("float16", "bfloat16", "O1", "native"),
            ("bfloat16", "float16", "O2", "exact"),
            ("bfloat16", "float32", "O1", "native"),
        ]
    ],
)
def test_adapters_train_as_on_the_same_base_in_float32(how, base, dtype, level, arithmetic):
    def trained(stored):
        model = nn.Sequential(Adapted(base, stored, 0), Adapted(base, stored, 1))
        held = [(t.dtype, t.data_ptr()) for layer in model for t in layer.base.parameters()]
        policy = Policy(dtype, level=level, arithmetic=arithmetic, loss_scale=64)
        amp = MixedPrecision(model, paddle.optimizer.SGD(0.1, model.parameters()), policy)
        step = amp.compile(lambda x: (model(x) ** 2).mean(), how)
        assert all(bool(step(paddle.to_tensor(X)).applied) for _ in range(2))
        amp.load_state_dict(amp.state_dict())
        amp.export()
        assert held == [(t.dtype, t.data_ptr()) for layer in model for t in layer.base.parameters()]
        return {name: to_numpy(t) for name, t in model.named_parameters()}

    np.testing.assert_equal(trained(base), trained("float32"))


def test_the_backward_pass_keeps_no_float32_copy_of_the_base():
    layer, x = Adapted("bfloat16", "bfloat16", 0, 1024), paddle.ones([1, 1024])
    amp = MixedPrecision(layer, optim.SGD(0.1), Policy("bfloat16"))
    with amp.autocast():
        x, before = layer(x), allocated()
        x = layer(x)
        assert 0 < allocated() - before < 2**20  # One copy would take 4 MiB.


def test_a_base_that_is_unfrozen_gets_a_master_and_is_half_again_afterwards():
    model = Adapted("bfloat16", "bfloat16", 0)
    start = to_numpy(model.base.bias)
    amp = MixedPrecision(model, optim.SGD(1e-4), Policy("bfloat16", level="O2"))
    for frozen in (False, True, False):
        model.base.bias.stop_gradient, model.down.weight.stop_gradient = frozen, not frozen
        model.add_sublayer(f"spare{len(model.sublayers())}", nn.Linear(1, 1))
        amp.step(lambda: model.base.bias.sum())
    np.testing.assert_allclose(amp.master_weights()["base.bias"], start - 2e-4, atol=1e-7)
    amp.export()
    assert model.base.bias.dtype == model.base.weight.dtype == paddle.bfloat16


def test_a_half_weight_cannot_start_training_at_o1():
    model = Adapted("bfloat16", "bfloat16", 0)
    amp = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16"))
    model.base.weight.stop_gradient = False
    with pytest.raises(SettingError, match=r"'base\.weight' is bfloat16"):
        amp.step(lambda: model(paddle.to_tensor(X)).mean())


@pytest.mark.parametrize("mode", ["pir", "static"], indirect=True)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_program_takes_a_frozen_half_base(mode, dtype):
    model = nn.Linear(4, 1, nn.initializer.Constant(0), False)
    model.base = model.create_parameter([4, 4], paddle.ParamAttr(trainable=False), dtype, True)
    amp = MixedPrecision(model, optim.SGD(1.0), Policy("bfloat16"))
    amp.step(
        lambda x: paddle.mean(model(nn.functional.linear(x, model.base))), paddle.static.data("x", [1, 4])
    )
    executor = paddle.static.Executor()
    executor.run(paddle.static.default_startup_program())
    amp.load_state_dict(amp.state_dict() | {"weight/base": np.full((4, 4), 0.375, "float32")})
    executor.run(feed={"x": np.ones((1, 4), "float32")})
    assert {name: set(value.flat) for name, value in amp.master_weights().items()} == {
        "weight": {-1.5},
        "base": {0.375},
    }
