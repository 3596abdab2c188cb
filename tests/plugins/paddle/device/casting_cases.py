"""The forward pass on a device with half kernels. `test_device.py` runs these."""

import threading

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn, static
from paddle.distributed.fleet.utils import recompute

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.backend import round_array
from ampbridge_paddle.private import own_amp
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.testing import programs
from plugins.paddle.autocast import test_builtin_layers as builtin
from plugins.paddle.autocast import test_fp8 as fp8
from plugins.paddle.autocast import test_regions as regions
from plugins.paddle.autocast import test_writes as writes
from plugins.paddle.device.simulated import allocated, counted
from plugins.paddle.support import Run, half, long_unless, normal
from plugins.paddle.sweeps import test_functions as functions
from plugins.paddle.sweeps.comparing import distance, in_float32, probed, under

X = normal(4, 8)
dtypes = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
levels = pytest.mark.parametrize("level", ["O1", "O2"])


def run_of(model, dtype="float16", **settings):
    return MixedPrecision(model, optim.SGD(0.1), Policy(dtype, **settings))


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu")


@levels
@dtypes
def test_products_and_activations_use_half_kernels(dtype, level):
    model, x = encoder(), paddle.to_tensor(normal(2, 4, 8))
    amp = run_of(model, dtype, level=level, loss_scale=8)
    with counted() as counts:
        assert amp.step(lambda: model(x).square().mean()).applied
    ran = set(counts.launches)
    assert {f"{name}:{dtype}" for name in ("matmul", "matmul_grad", "gelu", "gelu_grad")} <= ran
    assert not ran & {"matmul:float32", "gelu:float32", f"softmax:{dtype}", f"layer_norm:{dtype}"}


def convolutional():
    block = [nn.Conv2D(8, 8, 3, padding=1), nn.BatchNorm2D(8), nn.ReLU()]
    return nn.Sequential(*block, nn.Conv2D(8, 8, 1), nn.ReLU(), nn.Conv2DTranspose(8, 8, 1), nn.MaxPool2D(2))


HELD = {
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 2, 128, 0.0, "gelu"), (16, 32, 32), 0.75),
    "dense": (
        lambda: nn.Sequential(*[f() for f in (lambda: nn.Linear(32, 32), nn.ReLU) * 4]),
        (2048, 32),
        0.55,
    ),
    "convolutional": (convolutional, (8, 8, 32, 32), 0.6),
}


@levels
@pytest.mark.parametrize("name", HELD)
def test_the_backward_pass_holds_less_than_in_float32_and_no_more_than_under_auto_cast(name, level):
    make, shape, share = HELD[name]
    model, x = make(), paddle.to_tensor(normal(*shape))

    def held(block):
        before = allocated()
        with block:
            loss = model(x * 1).mean()
        return allocated() - before, loss

    plain, theirs = (held(paddle.amp.auto_cast(enable))[0] for enable in (False, True))
    ours = held(run_of(model, level=level).autocast())[0]
    assert 0 < ours <= min(share * plain, 1.05 * theirs)


@pytest.mark.parametrize("name", [name for name in builtin.MODELS if name != "attention"])
@pytest.mark.parametrize("level", [long_unless(True, "O2"), long_unless(False, "O1")])
def test_an_update_is_near_float32(name, level):
    builtin.test_an_update_is_near_float32_but_rounded(name, "native", level)


@pytest.mark.parametrize(
    ("name", "graph"),
    [
        long_unless((name, graph) in (("encoder", "to_static"), ("conv2d", "pir")), name, graph)
        for name, (*_, fits_legacy_ir) in builtin.MODELS.items()
        for graph in ("pir", "to_static", "static")[: 2 + fits_legacy_ir]
        if name != "attention"
    ],
)
def test_a_program_is_near_float32(name, graph):
    _, moved, start = builtin.trained(name, graph, "native", "O2")
    assert 1e-5 < distance(moved, builtin.plain(name, start)[1]) < 2e-2


def kinds_of_operands(program, name):
    found = [op for op in program.global_block().ops if op.name() == f"pd_op.{name}"]
    return {p.dtype_of(op.operand_source(0)) for op in found}


@pytest.mark.parametrize(("dtype", "level"), [("float16", "O2"), ("bfloat16", "O1")])
def test_the_types_in_a_program(dtype, level):
    with programs.entered("pir"):
        model = nn.LayerList([encoder(), nn.LSTM(8, 8), nn.Bilinear(8, 8, 8)])

        def loss_fn(x):
            y = model[1](model[0](x))[0]
            return paddle.mv(model[2](y[0], y[1]), y[0, 0]).mean()

        run_of(model, dtype, level=level).step(loss_fn, static.data("x", [2, 4, 8]))
        program = static.default_main_program()
        narrow, wide = ["matmul", "matmul_grad", "gelu"], ["softmax", "layer_norm", "rnn", "bilinear", "mv"]
        found = {name: kinds_of_operands(program, name) for name in narrow + wide}
    assert found == dict.fromkeys(narrow, frozenset([dtype])) | dict.fromkeys(wide, frozenset(["float32"]))


def test_attention_chooses_the_flash_kernel_even_for_a_float32_query(monkeypatch):
    choosing = pytest.importorskip("paddle.nn.functional.sdpa", reason="Older releases ask CUDA itself.")
    monkeypatch.setattr(choosing, "check_flash_attention_hardware_support", lambda _: True)
    allowing = paddle.nn.attention.sdpa_kernel(
        [choosing.SDPBackend.FLASH_ATTENTION, choosing.SDPBackend.MATH]
    )
    with programs.entered("pir"), allowing:
        model = nn.Linear(8, 8)
        with run_of(model).autocast():
            query = model(static.data("x", [2, 4, 1, 8])) * static.data("rotation", [8])
            F.scaled_dot_product_attention(query, query, query, static.data("mask", [2, 1, 4, 4]))
        (op,) = (op for op in static.default_main_program().global_block().ops if "flash_attn" in op.name())
        assert p.dtype_of(query) == "float32"
        assert [p.dtype_of(op.operand_source(index)) for index in (0, 1, 2, 4)] == ["float16"] * 4


@pytest.mark.parametrize("product", [paddle.mv, lambda a, b: F.bilinear(a[:1], b[None], a[None, :, :])[0]])
def test_a_product_without_a_half_kernel_is_emulated(product):
    a, b = normal(8, 8), normal(8, seed=1)
    true = product(*map(paddle.to_tensor, (half(a), half(b)))).numpy()
    with run_of(nn.Linear(1, 1)).autocast():
        found = product(paddle.to_tensor(a), paddle.to_tensor(b))
    np.testing.assert_array_equal(found.numpy(), true.astype("float16"), strict=True)


# Paddle has eig's gradient and lstsq only for a CPU and for CUDA.
@pytest.mark.parametrize("name", sorted({*functions.LINALG, *functions.OTHERS} - {"eig", "lstsq"}))
def test_a_function_of_a_half_activation_is_near_float32(name):
    model, x = functions.giving(functions.POSITIVE)

    def loss_fn():
        return probed((functions.LINALG | functions.OTHERS)[name](model(x)))

    true, found = in_float32(model, loss_fn), under(Policy("bfloat16", level="O2"), model, loss_fn)
    assert (
        max(distance(*pair) for pair in zip(found, true, strict=True)) < 8 * 2**-7
    )  # As in the sweep of layers.


@pytest.mark.parametrize("name", functions.GATHERS)
def test_a_row_that_is_taken_4096_times(name):
    functions.test_a_row_that_is_taken_4096_times_gets_the_whole_gradient(name, "float16", "native")


@pytest.mark.parametrize("name", ["nan_to_num", "frac", "sgn", "frexp", "trapezoid", "cumulative_trapezoid"])
def test_a_function_that_refuses_half_gets_float32(name):
    x = paddle.to_tensor(half(X))
    with run_of(nn.Linear(1, 1), "float16").autocast():
        found = getattr(x @ paddle.eye(8), name)()
    np.testing.assert_array_equal(paddle.utils.flatten(found)[0], paddle.utils.flatten(getattr(x, name)())[0])


def test_sigmoid_then_cross_entropy():
    functions.test_sigmoid_then_cross_entropy_keeps_its_loss_and_gradient("float16", "native")


MASKS = {
    "added": lambda scores, hidden: scores + hidden.astype("float32") * -1e9,
    "in the scores' dtype": lambda scores, hidden: scores + hidden.astype(scores.dtype) * -1e9,
    "converted": lambda scores, hidden: scores + (hidden.astype("float32") * -1e9).astype(scores.dtype),
    "filled": lambda scores, hidden: scores.masked_fill(hidden, -1e9),
    "selected": lambda scores, hidden: paddle.where(hidden, paddle.full_like(scores, -1e9), scores),
    "added in place": lambda scores, hidden: (scores * 1).add_(hidden.astype("float32") * -1e9),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_of_minus_1e9_even_over_a_whole_row(name):
    model, hidden = nn.Linear(8, 2), paddle.to_tensor([[False, True], [True, True]])

    def loss_fn():
        chances = F.softmax(MASKS[name](model(paddle.to_tensor(X[:2])), hidden))
        return chances.square().mean(), chances

    report = run_of(model, loss_scale=8).step(loss_fn)
    assert report.applied
    np.testing.assert_allclose(report.extras.numpy(), [[1, 0], [0.5, 0.5]], atol=1e-6)


def test_relu_does_not_hide_an_overflow():
    model = nn.Linear(8, 8)
    amp = run_of(model)
    for rows in (1, 4096):
        assert amp.step(lambda x: F.relu(model(x)).mean(), paddle.full([rows, 8], np.nan)).forward_fault


@pytest.mark.parametrize("name", writes.WRITE_CASES)
def test_a_write_to_a_weight(name):
    writes.test_a_write_counts_at_float32s_precision_and_is_seen(name, "native O2")


@pytest.mark.parametrize("name", regions.ISLAND_CASES)
def test_an_island(name):
    regions.test_an_island_is_float32_and_sees_the_master(name, "native")


@pytest.mark.parametrize("graph", ["dygraph", long_unless(False, "pir"), long_unless(False, "to_static")])
def test_nested_regions(graph):
    regions.test_regions_train_in_every_mode(graph, "native")


@pytest.mark.parametrize("through", [recompute, regions.Recomputed.apply])
def test_a_recomputed_block(through):
    regions.test_a_recomputed_block_keeps_its_regions(through)


@pytest.mark.parametrize(
    ("settings", "narrow"),
    [
        ({}, "first second sum"),
        ({"deny_layers": ["0"], "level": "O2"}, "second"),
        ({"deny_ops": ["linear"], "allow_layers": ["0"]}, "first"),
        ({"deny_ops": ["elementwise"], "allow_ops": ["softmax"]}, "first second softmax"),
    ],
)
def test_lists(settings, narrow):
    model, x = nn.LayerList([nn.Linear(8, 8), nn.Linear(8, 8)]), paddle.to_tensor(X)
    with run_of(model, **settings).autocast():
        shown = {"first": model[0](x), "second": model[1](x), "softmax": F.softmax(x)}
        shown["sum"] = shown["first"] + shown["second"]
    assert [name for name, y in shown.items() if y.dtype == paddle.float16] == narrow.split()


def test_an_operator_that_autocast_does_not_see_is_cast_by_paddle():
    model, unseen = nn.Linear(8, 8), [paddle._C_ops.matmul, paddle._C_ops.exp]
    with run_of(model).autocast():
        y = unseen[0](paddle.to_tensor(X), model.weight, False, False)
        assert (y.dtype, unseen[1](y).dtype) == (paddle.float16, paddle.float32)


@dtypes
def test_the_switch_is_the_one_that_auto_cast_throws(dtype):
    before = own_amp.current(), own_amp.lists()
    with programs.entered("pir"), paddle.amp.auto_cast(dtype=dtype):
        state, (white, black) = own_amp.current(), own_amp.lists()
    with run_of(nn.Linear(1, 1), dtype).autocast():
        assert own_amp.current() == state
        assert own_amp.lists()[0] <= white
        assert own_amp.lists()[1] == black
    assert (own_amp.current(), own_amp.lists()) == before


def test_threads_and_failures_leave_paddles_amp_alone():
    model, x, seen = nn.Linear(8, 8), paddle.to_tensor(X), []
    before = own_amp.current(), own_amp.lists()

    def other():
        seen.append(model(x).dtype)
        with run_of(model, "bfloat16").autocast():
            seen.append(model(x).dtype)

    def loss_fn():
        (thread := threading.Thread(target=other)).start()
        thread.join()
        seen.append(bool(own_amp.lists()[0]) and model(x).dtype)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_of(model).step(loss_fn)
    assert seen == [paddle.float32, paddle.bfloat16, paddle.float16]
    assert (own_amp.current(), own_amp.lists()) == before


def test_a_frozen_half_base_is_not_copied_and_a_shared_weight_is_cast_once():
    model = nn.LayerList([nn.Linear(256, 256, bias_attr=False) for _ in range(2)])
    model[0].to(dtype="float16")
    model[0].weight.stop_gradient = True
    x, amp = paddle.ones([1, 256]), run_of(model, level="O2")
    before = allocated()
    with amp.autocast():
        for _ in range(10):
            x = model[0](model[1](x))
        assert 2 * 256**2 <= allocated() - before < 3 * 256**2


def test_values_leave_a_step_as_numbers():
    model, x = nn.Linear(8, 8), paddle.to_tensor(X)
    amp = run_of(model, "bfloat16")
    with amp.autocast():
        inside = model(x).numpy()
    outside = amp.step(lambda: (model(x).mean(), model(x))).extras.numpy()
    np.testing.assert_array_equal(outside, inside, strict=True)
    np.testing.assert_array_equal(round_array(inside, "bfloat16"), inside, strict=True)


@pytest.mark.parametrize("graph", ["dygraph", long_unless(False, "to_static")])
def test_exact_has_the_cpus_bits(graph):
    def moved(device):
        model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2)).to(device=device)
        policy = Policy("float16", level="O2", arithmetic="exact", loss_scale=8, clip_norm=0.1)
        x = paddle.to_tensor(X, place=device)
        run = Run(graph, model, lambda: F.softmax(model(x))[:, 0].mean(), policy, optim.AdamW(0.1))
        run.step(), run.step()
        return run.moved()

    np.testing.assert_array_equal(moved("simulated:0"), moved("cpu"))


@pytest.mark.parametrize(
    ("mode", "name", "recipe", "level"),
    [
        ("dygraph", "linear", "tensorwise", "O1"),
        ("dygraph", "recomputed", "mx", "O2"),
        *(long_unless(False, "dygraph", name, "rowwise", "O2") for name in fp8.FORMS),
        *(
            long_unless(False, m, "operator", r, "O2")
            for m in ("static", "pir", "to_static")
            for r in fp8.RECIPES
        ),
    ],
)
def test_fp8_is_emulated_in_float32(mode, name, recipe, level):
    with counted() as counts:
        found = fp8.stepped(mode, fp8.FORMS[name], recipe, level=level)
    fp8.assert_rounded(found, fp8.products(recipe))
    assert counts.launches["matmul:float32"] >= 3
    assert not counts.launches["matmul:bfloat16"]
