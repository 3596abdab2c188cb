"""FP8 reaches a linear layer however the model writes it, and nothing else."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampbridge import AmpError, MixedPrecision, Policy, optim
from ampbridge.equivalence.low_precision import quantized
from ampbridge_torch import devices
from ampbridge_torch.private.compiler import can_trace_autograd

long = pytest.mark.long


@pytest.fixture(params=["emulated", "half kernels", "exact"])
def policy(request, monkeypatch):
    monkeypatch.setattr(devices, "cpu_capabilities", lambda: {"avx512_bf16": request.param == "half kernels"})
    arithmetic = "exact" if request.param == "exact" else "native"
    return lambda **settings: Policy(
        "bfloat16", **{"level": "O2", "fp8": "mx", "arithmetic": arithmetic, **settings}
    )


def rows(x):
    return x.reshape(-1, 40)


# Each gives x @ w.T, for x of (3, 14, 40) and w of (36, 40), in some shape.
FORMS = {
    "linear": F.linear,
    "keywords": lambda x, w: F.linear(input=x, weight=w),
    "operator": lambda x, w: x @ w.T,
    "cast": lambda x, w: torch.matmul(x, w.to(x.dtype).t()),
    "weight first": lambda x, w: (w @ x.mT).mT,
    "mm": lambda x, w: rows(x).mm(w.t()),
    "addmm": lambda x, w: torch.addmm(x.new_zeros(36), rows(x), w.t()),
    "scaled addmm": lambda x, w: torch.addmm(x.new_ones(1), rows(x), w.t(), beta=0, alpha=2) / 2,
    "bmm": lambda x, w: torch.bmm(x, w.t().expand(3, -1, -1)),
    "inner": torch.inner,
    "einsum": lambda x, w: torch.einsum("...i,oi->...o", x, w),
    "einsum of heads": lambda x, w: torch.einsum(
        "bshd,ohd->obs", x.view(3, 14, 4, 10), w.view(36, 4, 10)
    ).movedim(0, 2),
    "implicit einsum": lambda x, w: torch.einsum("abc,dc", [x, w]),
    "tensordot": lambda x, w: torch.tensordot(x, w, ([2], [1])),
    "tensordot by count": lambda x, w: torch.tensordot(x, w.T, 1),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([rows(x), w.T]),
    "checkpoint": lambda x, w: checkpoint(F.linear, x, w, use_reentrant=False),
    "re-entrant checkpoint": lambda x, w: checkpoint(F.linear, x, w, use_reentrant=True),
}


def operands():
    torch.manual_seed(0)
    return [
        (torch.randn(n, m) * 4 ** torch.randn(n, 1)).bfloat16().float()
        for n, m in ((42, 40), (36, 40), (42, 36))
    ]


def expected(x, w, slope, is_fp8=True):
    def product(a, b):
        a, b = (quantized(t.cpu().numpy(), 1, "mx") if is_fp8 else t.cpu().numpy() for t in (a, b))
        return a @ b.T

    return product(x, w), product(slope, w.T), product(slope.T, x.T)


def assert_near(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        ours = np.reshape(
            ours.detach().float().cpu().numpy() if torch.is_tensor(ours) else ours, theirs.shape
        )
        assert np.linalg.norm(ours - theirs) < 2**-8 * np.linalg.norm(theirs)


def three_products(form, policy, mode="eager", frozen=False):
    """The layer is never called, so only its weight tells what the lists say of it."""
    (x, w, slope), model = operands(), nn.ModuleDict({"layer": nn.Linear(40, 36, False)})
    model.shift = nn.Parameter(torch.zeros(3, 14, 40))
    model.layer.weight.requires_grad_(not frozen).data.copy_(w)
    amp = MixedPrecision(model, optim.SGD(2.0**20), policy)

    def loss_fn():
        y = form(x.view(3, 14, 40) + model.shift, model.layer.weight).reshape(42, 36)
        return (y * slope).sum(), y

    options = {} if mode == "eager" else {"backend": "aot_eager", "fullgraph": can_trace_autograd()}
    y, seen = amp.compile(loss_fn, mode, **options)().extras, amp.master_weights()
    return y, seen["shift"] / -(2**20), (w.cpu().numpy() - seen["layer.weight"]) / 2**20


@pytest.mark.parametrize("level", ["O2", pytest.param("O1", marks=long)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_quantized_unless_it_is_listed(form, level, policy):
    assert_near(three_products(FORMS[form], policy(level=level)), expected(*operands()))
    listed = three_products(FORMS[form], policy(level=level, half_layers="layer"))
    assert_near(listed, expected(*operands(), False))


@long
@pytest.mark.parametrize("form", [name for name in FORMS if "re-entrant" not in name])
def test_so_it_is_in_a_graph(form, policy):
    assert_near(three_products(FORMS[form], policy(), "compile"), expected(*operands()))
    listed = three_products(FORMS[form], policy(half_layers="layer"), "compile")
    assert_near(listed, expected(*operands(), False))


def test_a_frozen_weight_is_quantized(policy):
    assert_near(three_products(F.linear, policy(), frozen=True)[:2], expected(*operands())[:2])


def outputs(model, policy, call):
    amp = MixedPrecision(model, optim.SGD(), policy)
    with amp.autocast():
        result = call()
    amp.export()
    return result


def test_other_products_stay_out(policy):
    model = nn.ModuleList([nn.Conv1d(6, 6, 1), nn.LSTM(8, 8), nn.GRUCell(8, 8), nn.Bilinear(8, 8, 6)])
    x, stack = torch.randn(6, 6, 8), model[3].weight

    def call():
        stacked = [x @ stack, torch.einsum("bni,bio->bno", x, stack), x @ x.mT, F.linear(x, x[0])]
        return [model[0](x), model[1](x)[0], model[2](x[0]), model[3](x, x), *stacked]

    found, plain = (outputs(model, policy(fp8=recipe), call) for recipe in ("mx", None))
    torch.testing.assert_close(found, plain, rtol=0, atol=0)


@pytest.mark.parametrize("is_self", [True, False])
@pytest.mark.parametrize("listed", [(), "out_proj"])
def test_attention_is_four_layers_with_their_rows_batch_first(is_self, listed):
    packed, x, slope = nn.MultiheadAttention(8, 1, batch_first=True), *torch.randn(2, 3, 20, 8)
    apart = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("q", "k", "v", "out_proj")})
    memory = x if is_self else torch.randn(3, 17, 8)
    with torch.no_grad():
        packed.in_proj_weight[:8] *= 0.01
        for layer, w, b in zip(
            apart.values(),
            packed.in_proj_weight.chunk(3),
            packed.in_proj_bias.normal_().chunk(3),
            strict=False,
        ):
            layer.load_state_dict({"weight": w, "bias": b})
        apart.out_proj.load_state_dict(packed.out_proj.state_dict())
    slope = slope * 100 ** torch.randn(3, 1, 1)

    def by_hand():
        return apart.out_proj(F.scaled_dot_product_attention(apart.q(x), apart.k(memory), apart.v(memory)))

    for recipe in ("tensorwise", "mx"):
        policy = Policy("bfloat16", arithmetic="exact", fp8=recipe, half_layers=listed)
        ours, theirs = (
            outputs(packed, policy, lambda: packed(x, memory, memory)[0]),
            outputs(apart, policy, by_hand),
        )
        found = torch.autograd.grad(ours, [packed.in_proj_weight, packed.out_proj.weight], slope)
        *parts, last = torch.autograd.grad(theirs, [layer.weight for layer in apart.values()], slope)
        torch.testing.assert_close([ours, *found], [theirs, torch.cat(parts), last], rtol=0, atol=0)


def test_a_listed_layer_keeps_a_tied_weight_out_and_leaves_an_island_alone(policy):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight, x = model[0].weight, torch.randn(4, 8)

    def call():
        with torch.autocast(x.device.type, enabled=False):
            island = model[1](x)
        return model[0](x), model[1](x), island

    listed, plain = outputs(model, policy(half_layers="1"), call), outputs(model, policy(fp8=None), call)
    assert [torch.equal(a, b) for a, b in zip(listed, plain, strict=True)] == [False, True, True]
    rows = MixedPrecision(model, optim.SGD(), policy(half_layers="1")).fp8_layers()
    assert [(row.layer, row.is_fp8) for row in rows] == [("0", True), ("1", False)]


def test_a_projection_that_is_never_called_stays_out_inside_an_allowed_layer():
    model, x = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 1)}), torch.randn(5, 2, 8)
    allowed, plain = (
        outputs(
            model,
            Policy("bfloat16", arithmetic="exact", fp8="mx", half_layers="attention.out_proj", **settings),
            lambda: model.attention(x, x, x)[0],
        )
        for settings in ({"allow_layers": "attention", "deny_ops": "linear"}, {})
    )
    assert torch.equal(allowed, plain)


def test_transforms_and_empty_batches_work(policy):
    layer, x = nn.Linear(8, 4), torch.randn(3, 5, 8).bfloat16().float()

    def call():
        gradient = torch.func.grad(lambda x: layer(x).float().square().sum())
        tangent = torch.func.jvp(layer, (x[0],), (x[1],))[1].bfloat16()  # `exact` leaves it unrounded.
        assert layer(x[:0]).shape == (0, 5, 4)
        return [torch.vmap(gradient)(x).double(), tangent], [
            torch.stack([gradient(y) for y in x]).double(),
            F.linear(x[1], layer.weight),
        ]

    torch.testing.assert_close(*outputs(layer, policy(fp8="tensorwise"), call), rtol=0, atol=0)


@pytest.mark.cpu
def test_a_sparse_input_is_refused():
    layer = nn.Linear(8, 4)
    with pytest.raises(AmpError, match="sparse.*half_layers"):
        outputs(layer, Policy("bfloat16", fp8="mx"), lambda: layer(torch.eye(8).to_sparse()))


@long
@pytest.mark.parametrize("whole", [True, False], ids=["amp.compile", "torch.compile"])
def test_one_graph_serves_every_batch_size(whole, policy):
    losses = []
    for compiles in (False, True):
        torch.manual_seed(0)
        model = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        amp = MixedPrecision(model, optim.SGD(0), policy(half_layers="self_attn.out_proj"))
        options = {"backend": "aot_eager", "dynamic": True}
        forward = torch.compile(model, **options) if compiles and not whole else model
        settings = {"fullgraph": can_trace_autograd(), **options} if compiles and whole else {"mode": "eager"}
        step = amp.compile(lambda x, forward=forward: forward(x)[..., 0].float().square().mean(), **settings)
        losses.append([float(step(torch.randn(3, 11, 8)).loss)])
        with torch.compiler.set_stance("fail_on_recompile" if whole and can_trace_autograd() else "default"):
            losses[-1].append(float(step(torch.randn(5, 13, 8)).loss))
    assert losses[0] == losses[1]
