"""A write to a weight inside the loss counts at float32's precision. Plain Paddle is the reference."""

import gc
import weakref

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge.backend import round_array
from ampbridge_paddle.private.primitives import local
from plugins.paddle.support import TAKES_OUT, Run, cases, in_modes, normal

X, K, Q = (normal(4, 4, seed=seed) for seed in range(3))
POLICIES = {
    "native O2": Policy("bfloat16", level="O2"),
    "exact O2": Policy("bfloat16", level="O2", arithmetic="exact"),
    "exact O1": Policy("bfloat16", arithmetic="exact"),
}


def pair():
    model = nn.LayerList(nn.Linear(4, 4, nn.initializer.Assign(value), False) for value in (K, Q))
    model[0].weight.stop_gradient = True
    return model, model[0].weight, model[1].weight


def in_steps(k, q):
    new = k * 0.999
    early = new * 1
    new.add_(q * 0.001)
    k.scale_(3)
    k.copy_((new + early) / 2, False)


def edited_through_a_view(k, q):
    new = k.clone()
    new[0].zero_()
    k.set_value(new)


def summed_into_zeros(k, q):
    total = paddle.zeros([4, 4])
    total.add_(0.999 * k)
    total[:] = total + 0.001 * q
    paddle.assign(total, k)


def by_its_singular_value(k, q):
    u = paddle.ones([4, 1])
    for _ in range(3):
        v = F.normalize(k.T @ u, axis=0)
        u = F.normalize(k @ v, axis=0)
    k.set_value(k / (u.T @ k @ v))


def as_vectors(k, q):
    teacher, student = (nn.utils.parameters_to_vector([t]) for t in (k, q))
    nn.utils.vector_to_parameters(0.999 * teacher + 0.001 * student, [k])


def through_an_edited_array(k, q):
    array = (k * 1).numpy()
    array[:] = Q * 1.001
    k.set_value(array)


WRITES = {
    "assign": lambda k, q: paddle.assign(0.999 * k + 0.001 * q, k),
    "set_value": lambda k, q: k.set_value(0.999 * k + 0.001 * q),
    "copy_": lambda k, q: k.copy_(0.999 * k + 0.001 * q, False),
    "slice": lambda k, q: k.__setitem__(slice(1, 3), 0.999 * k[1:3] + 0.001 * q[:2]),
    "data": lambda k, q: setattr(k, "data", 0.999 * k.data + 0.001 * q),
    "through data": lambda k, q: k.data.copy_(0.999 * k + 0.001 * q.data, False),
    "through detach": lambda k, q: k.detach().scale_(0.999).add_(0.001 * q.detach()),
    "through a view": lambda k, q: k.reshape([16])[4:].scale_(0.999),
    "through a reshaped view": lambda k, q: k[1:].flatten_().scale_(0.999),
    "lerp_": lambda k, q: k.lerp_(q, 0.001),
    "out": lambda k, q: paddle.add(0.999 * k, 0.001 * q, out=k),
    "transposed": lambda k, q: k.set_value(q.T.contiguous()),
    "normalize": lambda k, q: k.set_value(F.normalize(paddle.tril(k).clip(-1, 1))),
    "product": lambda k, q: k.set_value(k - 0.001 * (k @ k.T @ k)),
    "constant": lambda k, q: nn.initializer.Assign(Q * 1.001)(k),
    "through NumPy": lambda k, q: k.set_value((0.999 * k + 0.001 * q).numpy()),
    "through an edited array": through_an_edited_array,
    "to_tensor": lambda k, q: k.set_value(paddle.to_tensor(0.999 * k + 0.001 * q)),
    "as vectors": as_vectors,
    "from a vector": lambda k, q: nn.utils.vector_to_parameters((0.999 * k + 0.001 * q).flatten(), [k]),
    "in steps": in_steps,
    "edited through a view": edited_through_a_view,
    "summed into zeros": summed_into_zeros,
    "singular value": by_its_singular_value,
}
WRITE_CASES = cases(WRITES, {"out": TAKES_OUT})


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", WRITE_CASES)
def test_a_write_counts_at_float32s_precision_and_is_seen(name, policy):
    (model, k, q), (_, true_k, true_q) = pair(), pair()
    amp = MixedPrecision(model, optim.SGD(0.1), POLICIES[policy])
    for _ in range(2):
        with paddle.no_grad():
            WRITES[name](true_k, true_q)
            with amp.autocast():
                view = k.T
                model[0](paddle.eye(4))
                WRITES[name](k, q)
                seen = [y.numpy() for y in (model[0](paddle.eye(4)), (paddle.eye(4) @ view).T)]
        assert k.dtype == paddle.float32
        np.testing.assert_allclose(k.numpy(), true_k.numpy(), rtol=2e-6)
        np.testing.assert_array_equal(seen, [round_array(k.numpy(), "bfloat16")] * 2)


def test_a_write_needs_no_no_grad_and_may_use_an_older_alias():
    model, k, q = pair()
    amp, alias = MixedPrecision(model, optim.SGD(0.1), POLICIES["native O2"]), k.detach()
    with amp.autocast():
        k.set_value(0.999 * k + 0.001 * q)
        alias.add_(0.001 * (q - k).detach())
    np.testing.assert_allclose(k.numpy(), Q + 0.999**2 * (K - Q), rtol=1e-6)
    assert k.stop_gradient


@pytest.mark.parametrize(("mode", "policy"), in_modes(POLICIES), indirect=["mode"])
def test_a_teacher_follows_its_student_in_every_mode(mode, policy):
    model, k, q = pair()

    def loss_fn(x):
        teacher, student = map(local, (k, q))  # A program other than the model's has to declare them.
        with paddle.no_grad():
            paddle.assign(teacher * 0.999 + student * 0.001, teacher)
        return paddle.mean(model[0](x) * model[1](x))

    run = Run(mode, model, loss_fn, POLICIES[policy])
    for _ in range(3):
        teacher, student = run.amp.master_weights().values()
        run.step(X)
        np.testing.assert_allclose(
            run.amp.master_weights()["0.weight"], 0.999 * teacher + 0.001 * student, rtol=1e-6
        )


def test_to_static_refuses_a_write_through_a_view():
    model, k, _ = pair()
    run = Run(
        "to_static", model, lambda x: paddle.assign(x, k.T).sum() + model[1](x).sum(), POLICIES["native O2"]
    )
    with pytest.raises(AmpError, match="through a view"):
        run.step(X)


@pytest.mark.parametrize("policy", ["native O2", "exact O2"])
def test_evaluation_reads_a_weight_as_training_does(policy):
    model, _, q = pair()
    with MixedPrecision(model, optim.SGD(0.1), POLICIES[policy]).autocast():
        for training in (True, False):
            with paddle.set_grad_enabled(training):
                for read in (q, q.detach(), q.T.T, q.detach()[:]):
                    np.testing.assert_array_equal((read * 1).numpy(), round_array(Q, "bfloat16"))
                np.testing.assert_array_equal((q.data * 1).numpy(), Q)


def test_noise_that_is_added_to_a_weight_is_drawn_once():
    def noisy(k, q):
        paddle.seed(1)
        k.set_value(k + F.dropout(q) * 0.001)
        return k.numpy(), paddle.rand([1]).item()

    model, *weights = pair()
    with MixedPrecision(model, optim.SGD(0.1), POLICIES["native O2"]).autocast():
        found, next_draw = noisy(*weights)
    expected, true_draw = noisy(*pair()[1:])
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert next_draw == true_draw


def test_evaluation_keeps_no_activation_alive():
    model, k, _ = pair()
    with MixedPrecision(model, optim.SGD(0.1), POLICIES["native O2"]).autocast(), paddle.no_grad():
        for rows, repeats in ((5, 1), (1, 250)):
            held = weakref.ref(x := paddle.ones([rows, 4]))
            for _ in range(repeats):
                x = x @ k
            gc.collect()
            assert held() is None


def clipped_rows():
    return nn.Embedding(4, 4, max_norm=1.0)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("wrap", ["weight_norm", "spectral_norm", "max_norm"])
def test_small_updates_of_a_reparametrised_weight_add_up(wrap, policy):
    def trained(policy):
        paddle.seed(0)
        np.random.seed(0)
        model = clipped_rows() if wrap == "max_norm" else getattr(nn.utils, wrap)(nn.Linear(4, 4))
        x, target = paddle.arange(4) if wrap == "max_norm" else paddle.to_tensor(X), paddle.to_tensor(K)
        optimizer = paddle.optimizer.SGD(1e-4, model.parameters())
        for _ in range(20):
            model(x)
        start = np.concatenate([w.numpy().ravel() for w in model.parameters()])
        amp = policy and MixedPrecision(model, optimizer, policy)
        for _ in range(10):
            if amp:
                amp.step(lambda: (model(x) * target).sum())
            else:
                (model(x) * target).sum().backward()
                optimizer.step()
                optimizer.clear_grad()
        return np.concatenate([w.numpy().ravel() for w in model.parameters()]) - start, model(x)

    (moved, y), (true_move, true_y) = trained(POLICIES[policy]), trained(None)
    assert np.linalg.norm(moved - true_move) < 0.02 * np.linalg.norm(true_move)
    assert y.dtype == paddle.float32
    np.testing.assert_allclose(y.numpy(), true_y.numpy(), atol=1e-2)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_detached_weight_can_have_a_gradient_of_its_own(policy):
    model, _, q = pair()
    with MixedPrecision(model, optim.SGD(0.1), POLICIES[policy]).autocast():
        leaf = q.detach()
        leaf.stop_gradient = False
        (gradient,) = paddle.grad((paddle.eye(4) @ leaf).sum(), leaf)
    assert gradient.tolist() == [[1] * 4] * 4


CONVERSIONS = {
    "to float32": lambda layer: layer.to(dtype="float32"),
    "to an activation's dtype": lambda layer: layer.to(dtype=layer(paddle.eye(4)).dtype),
    "to the policy's dtype": lambda layer: layer.to(dtype="bfloat16"),
    "to its device": lambda layer: layer.to("cpu"),
}


@pytest.mark.parametrize("policy", ["native O2", "exact O2"])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_layer_that_the_forward_pass_converts_keeps_its_master(name, policy):
    model, _, q = pair()
    amp = MixedPrecision(model, optim.SGD(1e-5), POLICIES[policy])
    for _ in range(3):
        amp.step(lambda: CONVERSIONS[name](model[1])(paddle.eye(4)).sum())
    assert q.dtype == paddle.float32
    np.testing.assert_allclose(q.numpy(), Q - 3e-5, rtol=0, atol=5e-7)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("before", "after"), [("float16", "float32"), ("float32", "float16")])
def test_a_frozen_layer_that_the_forward_pass_converts_stays_converted(before, after, policy):
    model, k, q = pair()
    model[0].to(dtype=before)
    amp = MixedPrecision(model, optim.SGD(0.5), POLICIES[policy])
    for _ in range(2):
        amp.step(lambda: (model[0].to(dtype=after)(paddle.eye(4)) + q).sum())
    assert k.dtype == getattr(paddle, after)
    np.testing.assert_array_equal(k.numpy(), paddle.to_tensor(K).astype("float16").numpy())
    np.testing.assert_allclose(q.numpy(), Q - 1, atol=1e-6)
