"""Operations that have no half kernel, or that lose their meaning in half precision."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ampbridge import AmpWarning, MixedPrecision, Policy, optim

POLICIES = [
    Policy("float16", loss_scale=1),
    Policy("bfloat16", level="O2"),
    Policy("bfloat16", level="O2", arithmetic="exact"),
]
policies = pytest.mark.parametrize("policy", POLICIES, ids=lambda p: f"{p.dtype}-{p.level}-{p.arithmetic}")
N = 4096


def identity(size):
    layer = nn.Linear(size, size, bias=False)
    nn.init.eye_(layer.weight)
    return layer


def loss_and_gradient(policy, function, x):
    """Feed `function` from a projection that changes nothing, under a policy or in plain float32."""
    model, x = identity(x.shape[-1]), x.clone().requires_grad_()
    if policy is None:
        loss = function(model(x))
        loss.backward()
        return float(loss.detach()), x.grad
    report = MixedPrecision(model, optim.SGD(), policy).step(lambda: function(model(x)))
    assert report.applied
    return float(report.loss), x.grad


def assert_as_in_float32(policy, function, x):
    unit = torch.finfo(getattr(torch, policy.dtype)).eps
    (loss, gradient), expected = loss_and_gradient(policy, function, x), loss_and_gradient(None, function, x)
    assert loss == pytest.approx(expected[0], rel=unit)
    assert expected[1].abs().max() > 0
    torch.testing.assert_close(gradient, expected[1], rtol=0, atol=unit * float(expected[1].abs().max()))


def written_by_index(h):
    spectrum = torch.zeros(2, 2, dtype=torch.complex64)
    spectrum[torch.tensor([1, 0])] = torch.fft.fft(h)
    return spectrum.abs().sum()


def sorted_into_buffers(h):
    values = torch.sort(h.detach(), out=(torch.empty(0), torch.empty(0, dtype=torch.long))).values
    return (values * h).sum()


NO_KERNEL = {
    "slogdet": lambda h: torch.linalg.slogdet(h).logabsdet,
    "det": lambda h: h.det(),
    "pinv": lambda h: torch.linalg.pinv(h).sum(),
    "solve_triangular": lambda h: torch.linalg.solve_triangular(h, torch.eye(2), upper=True).sum(),
    "matrix_exp": lambda h: torch.matrix_exp(h).sum(),
    "an overload": lambda h: torch.ops.aten.linalg_matrix_exp.default(h).sum(),
    "complex": lambda h: torch.complex(h, h).abs().sum(),
    "an imaginary number": lambda h: torch.exp(1j * h).real.sum(),
    "a complex buffer": lambda h: (torch.fft.fft(h) @ torch.full((2, 2), 1 + 2j)).abs().sum(),
    "a complex target": written_by_index,
    "several outputs": sorted_into_buffers,
    "a sparse matrix": lambda h: torch.sparse.mm(torch.eye(2).to_sparse(), h).sum(),
    "a norm in its input's type": lambda h: torch.linalg.vector_norm(h, dtype=h.dtype),
    "a norm in float32": lambda h: torch.linalg.vector_norm(h, dtype=torch.float32),
    "the type's least number": lambda h: h.max(torch.full((), torch.finfo(h.dtype).min)).sum(),
}


@policies
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(
            function, id=name, marks=[pytest.mark.not_simulated("sparse tensors")] * ("sparse" in name)
        )
        for name, function in NO_KERNEL.items()
    ],
)
def test_a_function_without_a_half_kernel_gives_float32s_value(function, policy):
    assert_as_in_float32(policy, function, torch.tensor([[2.0, 0.5], [-1.0, 1.5]]))


def first():
    return torch.zeros(N, dtype=torch.long)


def spread(h):
    return h.expand(N, 1) / N


REPEATS = {
    "a tensor": lambda h: h[first()],
    "a list": lambda h: h[:, [0] * N],
    "an array": lambda h: h[np.zeros(N, int)],
    "index_select": lambda h: h.index_select(0, first()),
    "gather": lambda h: h.gather(0, first()[:, None]),
    "take": lambda h: h.take(first()),
    "take_along_dim": lambda h: h.take_along_dim(first()[:, None], 0),
    "embedding": lambda h: torch.embedding(h, first()),
    "embedding_bag": lambda h: F.embedding_bag(first()[:, None], h, mode="sum"),
    "unfold": lambda h: F.unfold(h[None, None], 32, padding=31),
    "pad": lambda h: F.pad(h, (0, N - 1), "replicate"),
    "cummax": lambda h: F.pad(h, (0, N - 1)).cummax(1).values,
    "a wide pool": lambda h: F.max_pool1d(F.pad(h, (N - 1, N - 1)), N, 1),
    "a pool that enlarges": lambda h: F.adaptive_avg_pool2d(h[None], 64),
    "a large pool": lambda h: F.adaptive_avg_pool3d(h.expand(1, 32, 32, 32), 2),
    "index_add": lambda h: torch.zeros_like(h).index_add(0, first(), spread(h)),
    "index_add_": lambda h: torch.zeros_like(h).index_add_(0, first(), spread(h)),
    "scatter_add_": lambda h: torch.zeros_like(h).scatter_add_(0, first()[:, None], spread(h)),
    "scatter_reduce": lambda h: torch.zeros_like(h).scatter_reduce(0, first()[:, None], spread(h), "sum"),
    "index_put_": lambda h: torch.zeros_like(h).index_put_((first(),), spread(h), accumulate=True),
    "cumsum_": lambda h: spread(h).cumsum_(0)[-1],
}


@policies
@pytest.mark.parametrize("function", REPEATS.values(), ids=REPEATS)
def test_a_sum_of_many_small_terms_does_not_stall(function, policy):
    assert_as_in_float32(policy, lambda h: function(h).mean(), torch.ones(1, 1))


@policies
@pytest.mark.parametrize("use", ["a tensor", "index_select", "embedding_bag"])
def test_nor_does_the_gradient_of_a_weight(use, policy):
    model = identity(1)
    report = MixedPrecision(model, optim.SGD(), policy).step(lambda: REPEATS[use](model.weight).mean())
    assert float(report.grad_norm) == 1


@policies
@pytest.mark.parametrize("apply", [lambda h, mask: h.add_(-1e10 * mask), lambda h, mask: h.sub_(1e9 * mask)])
def test_a_mask_that_is_added_in_place_may_cover_a_whole_row(apply, policy):
    mask = torch.tensor([[0.0, 0, 1], [1, 1, 1]])
    assert_as_in_float32(
        policy, lambda h: apply(h, mask).softmax(1)[:, 0].sum(), torch.eye(2, 3) * (1 - mask[:, :1])
    )


def test_other_large_terms_still_overflow():
    model = identity(3)
    with MixedPrecision(model, optim.SGD(), Policy("float16")).autocast():
        total = model(torch.ones(3)).add_(torch.tensor([-1e5, 1e9, -torch.inf]))
    assert total.tolist() == [-torch.inf, torch.inf, -torch.inf]


@policies
def test_a_quotient_is_truncated_before_it_is_rounded(policy):
    model = identity(1)
    with MixedPrecision(model, optim.SGD(), policy).autocast():
        assert (
            model(torch.tensor([203.0])).detach().div_(torch.tensor([1.0001]), rounding_mode="trunc") == 202
        )


def test_gathers_and_scatters_give_half_results():
    model = identity(1)
    with MixedPrecision(model, optim.SGD(), Policy("float16")).autocast():
        h = model(torch.ones(1, 1))
        assert [name for name, function in REPEATS.items() if function(h).dtype != torch.float16] == [
            "cummax"
        ]


PROBABILITIES = {
    "sigmoid": lambda h: F.binary_cross_entropy(h.sigmoid(), torch.zeros(1, 1)),
    "layers": lambda h: nn.BCELoss()(nn.Sigmoid()(h).view(-1).float(), torch.zeros(1)),
    "expit": lambda h: F.binary_cross_entropy(torch.special.expit(h), torch.zeros(1, 1)),
    "softmax": lambda h: F.binary_cross_entropy(F.pad(h, (0, 1)).softmax(1)[:, 0], torch.zeros(1)),
    "softmin": lambda h: -F.softmin(F.pad(h, (0, 1)), 1)[0, 0].log(),
    "written out": lambda h: -(1 - torch.sigmoid(h)).log().sum(),
}


@policies
@pytest.mark.parametrize("function", PROBABILITIES.values(), ids=PROBABILITIES)
def test_a_confident_mistake_keeps_its_loss_and_gradient(function, policy):
    loss, gradient = loss_and_gradient(policy, function, torch.tensor([[10.0]]))
    assert (loss, float(gradient)) == pytest.approx((10, 1), rel=0.005)


@pytest.mark.parametrize(
    ("settings", "squash"), [({"allow_ops": "activation"}, torch.sigmoid), ({}, torch.sigmoid_)]
)
def test_probabilities_that_are_half_all_the_same_get_a_warning(settings, squash):
    with pytest.warns(AmpWarning, match="binary_cross_entropy_with_logits"):
        loss_and_gradient(
            Policy("bfloat16", **settings),
            lambda h: F.binary_cross_entropy(squash(h), torch.zeros(1, 1)),
            torch.ones(1, 1),
        )


@torch.library.custom_op("ampbridge_tests::only_float32", mutates_args=())
def only_float32(x: torch.Tensor, fails: bool) -> torch.Tensor:
    if fails:
        raise RuntimeError(f"The shape is wrong, at {x.element_size()} bytes.")
    return torch.nn.functional.pdist(x)


def test_another_librarys_operator_runs_again_in_float32_only_if_it_refuses_the_type():
    model = identity(2)
    with torch.no_grad(), MixedPrecision(model, optim.SGD(), Policy("float16")).autocast():
        h = model(torch.tensor([[0.0, 0.0], [3.0, 4.0]]))
        assert only_float32(h, False).tolist() == [5]
        with pytest.raises(RuntimeError, match="at 2 bytes"):
            only_float32(h, True)


def test_a_product_that_the_model_asks_for_in_float64_stays_float64():
    x = torch.tensor([[1 + 2.0**-40]], dtype=torch.float64)
    with MixedPrecision(identity(1), optim.SGD(), Policy("bfloat16")).autocast():
        assert (x @ torch.ones_like(x)).item() == 1 + 2.0**-40


@policies
def test_the_function_under_batch_norm_updates_its_statistics(policy):
    model, mean, variance = identity(1), torch.zeros(1), torch.ones(1)
    with MixedPrecision(model, optim.SGD(), policy).autocast():
        torch.batch_norm(
            model(torch.tensor([[1.0], [3.0]])), None, None, mean, variance, True, 0.5, 1e-5, False
        )
    assert (mean.item(), variance.item()) == (1, 1.5)


def test_an_embedding_with_max_norm_renormalises_its_master_and_sums_in_float32():
    model = nn.Embedding.from_pretrained(torch.tensor([[3.0, 4.0]]), freeze=False, max_norm=1)
    report = MixedPrecision(model, optim.SGD(0), POLICIES[1]).step(lambda: model(first())[:, 0].mean())
    assert float(report.grad_norm) == 1
    assert model.weight[0].tolist() == pytest.approx([0.6, 0.8])
