"""What autocast catches, and what it leaves alone."""

import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import matmul, nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn.functional import linear
from paddle.tensor import matmul as linalg_matmul

from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge.backend import round_array
from ampbridge_paddle.autocast.rounding import mend_gradients, rounded
from ampbridge_paddle.testing import programs
from plugins.paddle.support import TAKES_OUT, Run, cases, fits_half, half, in_modes, normal

X = normal(4, 4)
arithmetics = pytest.mark.parametrize("arithmetic", ["native", "exact"])
arithmetics_in_modes = pytest.mark.parametrize(
    ("mode", "arithmetic"), in_modes(["native", "exact"]), indirect=["mode"]
)


def set_up(model=None, dtype="float16", **settings):
    model = model or nn.Linear(4, 4)
    return model, MixedPrecision(model, optim.SGD(0.1), Policy(dtype, **settings))


PRODUCTS = {
    "operator": lambda x, w: x @ w,
    "function": lambda x, w: paddle.matmul(x=x, y=w),
    "method": lambda x, w: x.matmul(w),
    "imported": lambda x, w: matmul(x, w),
    "imported builtin": lambda x, w: linalg_matmul(x, w),
    "imported linear": lambda x, w: linear(x, w),
    "mm": paddle.mm,
    "einsum": lambda x, w: paddle.einsum("ij,jk->ik", x, w),
    "tensordot": lambda x, w: paddle.tensordot(x, w, 1),
    "view": lambda x, w: x @ w.T.reshape([16]).reshape([4, 4]).t(),
    "detached": lambda x, w: x @ w.detach(),
    "out": lambda x, w: paddle.matmul(x, w, out=paddle.zeros([4, 4])),
    "conv": lambda x, w: F.conv1d(x.reshape([4, 4, 1]), w.T.reshape([4, 4, 1])).reshape([4, 4]),
}


@arithmetics
@pytest.mark.parametrize("name", cases(PRODUCTS, {"out": TAKES_OUT}))
def test_functional_products_are_rounded(name, arithmetic):
    model, amp = set_up(arithmetic=arithmetic)
    with amp.autocast():
        y = PRODUCTS[name](paddle.to_tensor(X), model.weight)
    np.testing.assert_array_equal(y.numpy(), half(half(X).astype(float) @ half(model.weight.numpy())))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_is_right_at_every_exponent_in_both_directions(mode, dtype):
    values = np.outer(2.0 ** np.arange(-126, 127), [1, -1, 1 + 2**-11, -1.4999, 1 + 3 * 2**-8]).astype(
        "float32"
    )

    def build(x, g):
        x.stop_gradient = False
        y = rounded(x, dtype, "float32")
        differentiate = paddle.grad if paddle.in_dynamic_mode() else paddle.static.gradients
        (gradient,) = differentiate([y], [x], [g])
        if not paddle.in_dynamic_mode():
            mend_gradients()
        return {"y": y, "gradient": gradient}

    for found in programs.function(build)(values, values).values():
        np.testing.assert_array_equal(found, round_array(values, dtype))


@arithmetics_in_modes
def test_relu_does_not_hide_an_overflow(mode, arithmetic):
    model = nn.Linear(4, 4)
    run = Run(mode, model, lambda x: paddle.mean(F.relu(model(x))), Policy("float16", arithmetic=arithmetic))
    assert np.isnan(run.step(np.full((1, 4), np.nan, "float32"))["loss"])


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda scores: F.softmax(scores)[:, 0],
        lambda scores: F.log_softmax(scores.T, axis=0),
        lambda scores: F.cross_entropy(scores, paddle.zeros([1], "int64")),
    ],
    ids=["softmax", "log_softmax", "cross_entropy"],
)
def test_nor_does_softmax(mode, loss_of):
    model = nn.Linear(4, 16)

    def loss_fn(x):
        return paddle.mean(loss_of(F.relu(model(x)) @ paddle.ones([16, 16])))

    run = Run(mode, model, loss_fn, Policy("float16", loss_scale=1))
    assert [bool(run.step(np.full((1, 4), x, "float32"))["skipped"]) for x in (1, 3e4)] == [False, True]


def test_under_exact_a_tensor_may_be_written_after_arithmetic_with_a_number():
    def loss_fn():
        h = model(paddle.to_tensor(X)) / 2
        h[0] = h[1] * 2
        return h.masked_fill_(paddle.eye(4) > 0, 0).square().mean()

    model, amp = set_up(arithmetic="exact", loss_scale=128)
    expected = paddle.grad(loss_fn(), model.parameters())
    norm = np.sqrt(sum(float(gradient.square().sum()) for gradient in expected))
    assert float(amp.step(loss_fn).grad_norm) == pytest.approx(norm, rel=2e-3)


@arithmetics_in_modes
def test_a_mask_of_minus_1e9(mode, arithmetic):
    model = nn.Linear(4, 2)

    def loss_fn(x, mask):
        chances = F.softmax(model(x) + mask * -1e9)
        return paddle.mean(chances * chances), {"chances": chances}

    run = Run(mode, model, loss_fn, Policy("float16", level="O2", arithmetic=arithmetic))
    report = run.step(X[:1], np.array([[0, 1]], "float32"))
    assert not report["skipped"]
    np.testing.assert_allclose(
        report["chances"], [[1, 0]], rtol=0, atol=0 if arithmetic == "exact" else 1e-27
    )


@arithmetics_in_modes
def test_a_value_of_zero_has_a_gradient(mode, arithmetic):
    model = nn.Linear(4, 1)
    run = Run(
        mode, model, lambda x: paddle.mean(model(x)), Policy("bfloat16", level="O2", arithmetic=arithmetic)
    )
    run.amp.load_state_dict(run.amp.state_dict() | {"weight/bias": np.zeros(1, "float32")})
    run.step(X)
    assert run.amp.master_weights()["bias"] == np.float32(-0.1)


@arithmetics
def test_a_hook_on_a_products_result_is_obeyed(arithmetic):
    model, amp = set_up(nn.Linear(4, 1), "bfloat16", arithmetic=arithmetic)
    with amp.autocast():
        y = model(paddle.to_tensor(X))
        y.register_hook(lambda gradient: gradient * 2)
        amp.backward(y.mean())
    assert amp.gradients()["bias"].item() == 2


def test_exact_has_no_clamp_and_no_float32_constant(mode):
    model = nn.Linear(4, 4)

    def loss_fn(x, label):
        shown = {"entropy": F.cross_entropy(x, label), "scaled": x * 0.1, "third": x / 3}
        return paddle.mean(model.weight), shown

    run = Run(mode, model, loss_fn, Policy("float16", arithmetic="exact", loss_scale=1))
    report = run.step(np.array([[1, -199]], "float32"), np.array([1]))
    assert report["entropy"] == 200
    assert report["scaled"].tolist() == [[0.1, -199 * 0.1]]
    assert report["third"].tolist() == [[1 / 3, -199 / 3]]


LISTS = [
    ({}, "first second"),
    ({"deny_layers": ["inner"]}, "second"),
    ({"deny_layers": ["inner"], "level": "O2"}, "second"),
    ({"deny_ops": ["linear"]}, ""),
    ({"deny_ops": ["linear"], "allow_layers": ["inner.*"]}, "first"),
    ({"allow_ops": ["softmax", "norm"]}, "first second softmax norm"),
    ({"promote": False}, "first second sum"),
]


@pytest.mark.parametrize(("mode", "case"), in_modes(LISTS), indirect=["mode"])
def test_lists(mode, case):
    settings, rounds = case
    model = nn.Sequential(
        ("inner", nn.Sequential(nn.Linear(4, 4))), ("outer", nn.Linear(4, 4)), ("norm", nn.LayerNorm(4))
    )

    def loss_fn(x):
        shown = {
            "first": model.inner(x),
            "second": model.outer(x),
            "softmax": F.softmax(x),
            "norm": model.norm(x),
        }
        return paddle.mean(shown["first"]), shown | {"sum": shown["second"] + x}

    report = Run(mode, model, loss_fn, Policy("float16", **settings)).step(X)
    assert [
        n for n in ("first", "second", "softmax", "norm", "sum") if fits_half(report[n])
    ] == rounds.split()


@arithmetics
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_gives_the_same_update(arithmetic, level, reentrant):
    def moved(through):
        blocks = nn.LayerList(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)) for _ in range(3))
        policy = Policy("bfloat16", level=level, arithmetic=arithmetic, deny_layers=["2.0"])
        run = Run(
            "dygraph",
            blocks,
            lambda x: paddle.mean(through(blocks[2], through(blocks[1], blocks[0](x))) ** 2),
            policy,
        )
        run.step(X)
        return run.moved()

    recomputed = moved(lambda block, x: recompute(block, x, use_reentrant=reentrant))
    np.testing.assert_array_equal(recomputed, moved(lambda block, x: block(x)))


@arithmetics
@pytest.mark.parametrize("graph", ["dygraph", "pir", "to_static"])
def test_a_gradient_penalty(graph, arithmetic):
    with programs.entered(graph):
        model = nn.Linear(1, 1, bias_attr=False)

        def loss_fn(x):
            x = x + 0
            x.stop_gradient = False
            y = model(x).sum()
            (slope,) = (
                paddle.static.gradients(y, x) if graph == "pir" else paddle.grad(y, x, create_graph=True)
            )
            return ((slope - 1) * (slope - 1)).sum()

        run = Run(
            graph, model, loss_fn, Policy("float16", level="O2", loss_scale=1024, arithmetic=arithmetic)
        )
        run.amp.load_state_dict(run.amp.state_dict() | {"weight/weight": np.full((1, 1), 2, "float32")})
        assert run.step(np.ones((1, 1), "float32"))["loss"] == 1
        assert run.amp.master_weights()["weight"] == np.float32(1.8)


def test_a_loop_in_a_program_carries_the_compute_dtype():
    with programs.entered("pir"):
        model, amp = set_up(arithmetic="exact")
        paddle.static.Executor().run(paddle.static.default_startup_program())

        def build(x):
            with amp.autocast():
                unrolled = model(model(x))
                _, looped = paddle.static.nn.while_loop(
                    lambda i, _: i < 2,
                    lambda i, y: (i + 1, model(y)),
                    loop_vars=[paddle.zeros([], "int64"), x],
                )
                return {"looped": looped, "unrolled": unrolled}

        np.testing.assert_array_equal(*programs.function(build)(X).values())


def test_another_thread_is_unaffected():
    model, amp = set_up(level="O2")
    x, seen = paddle.to_tensor(X), []
    expected = model(x).numpy()
    with amp.autocast():
        thread = threading.Thread(target=lambda: seen.append(model(x).numpy()))
        thread.start()
        thread.join()
        assert fits_half(model(x).numpy())
    np.testing.assert_array_equal(seen[0], expected)


@pytest.mark.parametrize("graph", ["pir", "to_static"])
def test_exact_serves_a_function_that_accepts_only_float32_in_a_program(graph):
    def moved(how):
        with programs.entered(how):
            model, policy = nn.Linear(4, 4), Policy("bfloat16", arithmetic="exact")
            run = Run(how, model, lambda x: paddle.mean(F.local_response_norm(model(x), 3, 1.0)), policy)
            run.step(normal(2, 4, 4))
            return run.moved()

    np.testing.assert_array_equal(moved(graph), moved("dygraph"))


class Products(paddle.io.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return paddle.matmul(paddle.to_tensor(X), paddle.to_tensor(X)).numpy()


@arithmetics
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_that_starts_inside_a_block_runs_uncast(workers, arithmetic):
    with set_up(arithmetic=arithmetic)[1].autocast():
        (batch,) = paddle.io.DataLoader(Products(), num_workers=workers, timeout=60)
    np.testing.assert_array_equal(paddle.utils.flatten(batch)[0].numpy()[0], Products()[0], strict=True)


DERIVATIVES = {
    "jacobian": lambda f, x: paddle.autograd.jacobian(f(x), x)[:],
    "hessian": lambda f, x: paddle.autograd.hessian(f(x).sum(), x)[:],
    "jvp": lambda f, x: paddle.incubate.autograd.jvp(f, x)[1],
    "vjp": lambda f, x: paddle.incubate.autograd.vjp(f, x)[1],
}


@arithmetics
@pytest.mark.parametrize("name", DERIVATIVES)
def test_derivatives_inside_a_block_have_float32s_values(name, arithmetic):
    model, amp = set_up(level="O2", arithmetic=arithmetic)

    def derivative():
        x = paddle.to_tensor(X[0], stop_gradient=False)
        return DERIVATIVES[name](lambda x: paddle.tanh(model(x)), x).numpy()

    true = derivative()
    with amp.autocast():
        assert 1e-5 < np.linalg.norm(derivative() - true) / np.linalg.norm(true) < 2**-8


def test_nothing_stays_patched_after_an_exception():
    def entry_points():
        owners = (paddle._C_ops, F, paddle, paddle.Tensor, paddle.pir.Value, paddle.static.Variable, nn.Layer)
        return [dict(vars(owner)) for owner in owners], linear, paddle.get_flags("FLAGS_enable_cse_in_dy2st")

    model, amp = set_up()
    amp.compile(lambda x: model(x).mean())(paddle.to_tensor(X))
    before = entry_points()
    for step in (lambda x: amp.step(lambda x: 1 / 0, x), amp.compile(lambda x: 1 / 0)):
        with pytest.raises(ZeroDivisionError):
            step(paddle.to_tensor(X))
    assert entry_points() == before
    assert not fits_half(model(paddle.to_tensor(X)).numpy())


def test_an_entry_point_that_someone_else_replaced_is_left_alone(monkeypatch):
    model, amp = set_up()
    original = matmul
    monkeypatch.setitem(globals(), "linear", theirs := object())
    with amp.autocast():
        assert linear is theirs
        assert fits_half(linalg_matmul(paddle.to_tensor(X), model.weight).numpy())
    assert (linear, matmul) == (theirs, original)


@arithmetics
def test_a_weight_written_under_autocast_is_seen(arithmetic):
    model, amp = set_up(level="O2", arithmetic=arithmetic)
    with amp.autocast():
        model(paddle.eye(4))
        model.weight.set_value(np.full((4, 4), 0.5, "float32"))
        assert model(paddle.eye(4)).numpy().tolist() == [[0.5] * 4] * 4


@arithmetics
def test_casts_and_writes_in_the_forward_pass(arithmetic):
    model, amp = set_up(arithmetic=arithmetic, loss_scale=1)

    def loss_fn(x):
        y = F.relu_(model(x.astype("float16")).astype("float32") * 1.0)
        rows = paddle.zeros([5, 4])
        rows[1:] = y
        return paddle.concat([rows, y]).sum()

    assert bool(amp.step(loss_fn, paddle.to_tensor(X)).applied)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_model_that_is_already_to_static_is_rounded(full_graph):
    model, x = (
        paddle.jit.to_static(nn.Sequential(nn.Linear(4, 4)), full_graph=full_graph),
        paddle.to_tensor(X),
    )
    model(x)
    with set_up(model)[1].autocast():
        assert fits_half(model(x).numpy())
    assert not fits_half(model(x).numpy())


def test_a_finished_program_is_refused(tmp_path):
    x = paddle.to_tensor(X)
    paddle.jit.save(nn.Linear(4, 4), str(tmp_path / "model"), [x])
    loaded = paddle.jit.load(str(tmp_path / "model"))
    with pytest.raises(AmpError, match="finished program"):
        set_up(loaded)
    with pytest.raises(AmpError, match="cannot round"), set_up()[1].autocast():
        loaded(x)


def test_indexing_is_still_seen_after_many_blocks_and_plain_calls():
    """Python 3.13 stops noticing changes to a class after a thousand, and keeps the `__getitem__` that it knows."""
    model = nn.Linear(2, 1)
    model.weight.set_value(np.full((2, 1), 1 + 2**-12, "float32"))
    amp = MixedPrecision(model, optim.SGD(), Policy("float16", level="O2"))

    def first_row():
        return model.weight[0]

    for _ in range(600):
        with amp.autocast():
            first_row()
        first_row()
    assert [first_row().item() for _ in range(100)] == [1 + 2**-12] * 100
    with amp.autocast():
        assert first_row().item() == 1
