"""The update on an accelerator. `test_device.py` runs these."""

import numpy as np
import paddle
import pytest
from paddle import nn

from ampbridge import MixedPrecision, Policy, optim
from plugins.paddle.device.simulated import DEVICE, counted
from plugins.paddle.kernels.test_kernels import OPTIMIZERS, loss_with_gradients
from plugins.paddle.kernels.test_low_precision import run_of
from plugins.paddle.support import long_unless, normal, parameter_list


@pytest.fixture
def default_device():
    yield paddle.set_device
    paddle.set_device(DEVICE)


def update_of(count, optimizer, **settings):
    """Return the counts of each update in a window, once the run has started, for this many tensors."""
    model = parameter_list(*normal(count, 8))
    amp = MixedPrecision(model, optimizer(model), Policy("float16", loss_scale=8, clip_norm=1, **settings))
    found = []
    for _ in range(2 * amp.policy.accumulate):
        amp.backward(loss_with_gradients(model, *normal(count, 8)))
        with counted() as counts:
            amp.update()
        found.append(counts)
    return found[amp.policy.accumulate :]


def launches_for_each_tensor(*args, **settings):
    few, many = (update_of(count, *args, **settings) for count in (4, 24))
    assert [counts.reads for counts in few] == [counts.reads for counts in many]
    return [(b.launches.total() - a.launches.total()) / 20 for a, b in zip(few, many, strict=True)]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("optimizer", [lambda _: optim.AdamW(), lambda _: optim.SGD(0.1, 0.9)])
def test_only_the_norm_takes_a_launch_for_each_tensor(optimizer, level):
    """Paddle's own clipping and AdamW take three. At O2 in float16 the weights' range is checked too."""
    assert launches_for_each_tensor(optimizer, level=level) == [1 if level == "O1" else 2]


def test_paddles_optimizer_gets_gradients_that_were_unscaled_together():
    assert launches_for_each_tensor(lambda model: paddle.optimizer.AdamW(parameters=model.parameters())) == [
        2
    ]


def test_a_micro_batch_inside_a_window_only_adds_its_gradients():
    assert launches_for_each_tensor(lambda _: optim.AdamW(), accumulate=3) == [1, 1, 3]
    *inside, last = update_of(4, lambda _: optim.AdamW(), accumulate=3)
    assert [counts.reads for counts in inside] == [0, 0]
    assert [counts.launches["fused_adam:float32"] for counts in (*inside, last)] == [0, 0, 1]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_kernels_follow_the_formula(name):
    def trained(arithmetic):
        model = parameter_list(normal(5, 7), normal(3), normal())
        policy = Policy(
            "bfloat16", arithmetic=arithmetic, loss_scale=8, clip_norm=2, accumulate=2, ema_decay=0.9
        )
        amp = MixedPrecision(model, OPTIMIZERS[name](), policy)
        for seed, size in enumerate([1, 1, np.inf, 1, 1e20, 1, 1, 1]):
            gradients = normal(5, 7, seed=seed) * np.float32(size), normal(3, seed=seed), normal(seed=seed)
            amp.step(loss_with_gradients, model, *gradients, weight=seed + 1)
        return {key: value for key, value in amp.state_dict().items() if key != "header"}

    found, true = trained("native"), trained("exact")
    assert found["counter/updates"] == 3
    for key in true:
        np.testing.assert_allclose(found[key], true[key], rtol=2e-5, atol=2e-7, err_msg=key)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("how", ["dygraph", "to_static"])
@pytest.mark.parametrize(("device", "default"), [(DEVICE, "cpu"), ("cpu", DEVICE)])
def test_the_place_is_the_models(default_device, device, default, how, own):
    default_device(device)
    model, x = nn.Linear(8, 8), paddle.to_tensor(normal(4, 8))
    default_device(default)
    optimizer = paddle.optimizer.Adam(0.1, parameters=model.parameters()) if own else optim.Adam(0.1)
    amp = MixedPrecision(model, optimizer, Policy("float16", loss_scale=8))
    step = amp.compile(lambda x: (model(x) ** 2).mean(), how)
    with counted() as counts:
        reports = [step(x) for _ in range(2)]
    amp.load_state_dict(amp.state_dict())
    assert float(reports[1].loss) < float(reports[0].loss)
    assert {str(t.place) for t in (*model.parameters(), reports[1].scale)} == {f"Place({device})"}
    assert counts.launches["matmul:float16"] == (0 if device == "cpu" else 2)
    assert paddle.get_device() == default


@pytest.mark.parametrize("name", ["stochastic", long_unless(False, "kahan")])
def test_updates_without_masters_have_the_bits_of_a_cpu(default_device, name):
    found = []
    for device in ("cpu", DEVICE):
        default_device(device)
        model, amp = run_of(name, [normal(257, 259), normal(5), normal(3, 2)])
        amp.step(lambda model=model: sum(w.sum() for w in model))
        found.append(amp.state_dict())
    for key in found[0].keys() - {"header"}:
        np.testing.assert_array_equal(found[1][key], found[0][key], err_msg=key)
