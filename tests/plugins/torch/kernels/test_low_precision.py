"""The kernel for Kahan and stochastic rounding and bfloat16 moments."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

from ampbridge import MixedPrecision, Policy, optim
from ampbridge.backend import Arithmetic, HostOps, kahan, stochastic
from ampbridge_torch.devices import has_cpp_compiler
from ampbridge_torch.kernels import draws, host_adam, low_precision, roundings
from ampbridge_torch.ops import TorchOps

HOST = Arithmetic(HostOps())


def without_masters(rounding, dtype="bfloat16", **settings):
    return Policy(dtype, level="O2", master_weights=False, rounding=rounding, **settings)


def patterns(count=100_000):
    """Random bits, and the neighbourhoods of the values at which the rule changes."""
    edges = np.float32([0, 2.0**-100, 65504, ml_dtypes.finfo(ml_dtypes.bfloat16).max, np.inf]).view(np.uint32)
    near = (edges[:, None] + np.arange(-70_000, 70_000, 25).astype(np.uint32)).ravel()
    random = np.random.default_rng(0).integers(0, 2**32, count, np.uint32)
    return np.concatenate([near, near ^ np.uint32(2**31), random, np.uint32([0x7FFFFFFF] * 9)]).view(
        np.float32
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_fast_roundings_are_the_cores(dtype, device):
    x, half = patterns(), getattr(torch, dtype)
    for draw in (
        np.random.default_rng(1).integers(0, 2**16, len(x)),
        np.zeros(len(x)),
        np.full(len(x), 65535),
    ):
        noise = torch.tensor(65535 - draw, dtype=torch.int32)
        ours = roundings.stochastic_(Arithmetic(TorchOps(device)), torch.tensor(x), noise, dtype)
        with np.errstate(all="ignore"):
            expected = stochastic(HOST, x, draw.astype(np.float32), dtype)
        np.testing.assert_array_equal(ours.to(half).float().cpu(), expected)
    w, c, change = (torch.randn(3, 50_000) * 8 ** torch.randn(3, 50_000)).clamp(-1e4, 1e4)
    w, c = w.to(half), c.to(half).float()
    expected = kahan(HOST, *(t.float().cpu().numpy() for t in (w, c, change)), dtype)
    np.testing.assert_array_equal(torch.stack(roundings.kahan(w, c - change)).float().cpu(), expected)


def trained(optimizer, policy, half=False, steps=2):
    """Sizes that cross pages and chunks, a layout of its own, and a norm that stays float32."""
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(shape) for shape in ((), (0,), (7,), (520, 515), (4, 3, 5, 2))])
    model[4].data = model[4].data.contiguous(memory_format=torch.channels_last)
    model = nn.ModuleList([model.bfloat16() if half else model, nn.LayerNorm(5)])
    amp = MixedPrecision(model, optimizer, policy)
    for _ in range(steps):
        amp.backward(sum((p * torch.randn(p.shape)).sum() for p in model.parameters()))
        state = torch.get_rng_state()
        assert amp.update().applied
        assert torch.equal(state, torch.get_rng_state())
    return {key: value for key, value in amp.state_dict().items() if isinstance(value, np.ndarray)}


SMALL = {"lr": 1e-3, "weight_decay": 0.1, "moments": "bfloat16"}
CASES = {
    "SGD, kahan": (lambda: optim.SGD(1e-3, 0.9, weight_decay=0.1), without_masters("kahan"), 0),
    "SGD, stochastic": (lambda: optim.SGD(1e-3), without_masters("stochastic", "float16", loss_scale=4), 0),
    "keras": (lambda: optim.AdamW(variant="keras", **SMALL), without_masters("stochastic", clip_norm=1), 0),
    "L2, kahan": (lambda: optim.Adam(**SMALL), without_masters("kahan"), 1e-3),
    "L2, stochastic": (lambda: optim.Adam(**SMALL), without_masters("stochastic"), 1e-3),
    "fused, kahan": (lambda: optim.AdamW(**SMALL), without_masters("kahan", clip_norm=1), 1e-3),
    "fused, stochastic": (lambda: optim.AdamW(**SMALL), without_masters("stochastic", clip_norm=1), 1e-3),
    "a half model's masters": (
        lambda: optim.AdamW(variant="bert", **SMALL),
        Policy("bfloat16", level="O2"),
        0,
    ),
}


@pytest.mark.parametrize("case", [*CASES, "fused, kahan, no compiler", "fused, stochastic, no compiler"])
def test_the_kernel_ends_where_the_core_does(case, monkeypatch):
    """torch's fused Adam rounds its float32 steps differently, which may tip this `share` of the half roundings."""
    optimizer, policy, share = CASES[case.removesuffix(", no compiler")]
    if case not in CASES:
        monkeypatch.setattr(host_adam, "loop", lambda: None)
    ours = trained(optimizer(), policy, policy.master_weights)
    monkeypatch.setattr(low_precision.RoundingKernel, "_update", lambda self, job: list(job.gradients.scaled))
    theirs = trained(optimizer(), policy, policy.master_weights)
    for key, values in ours.items():
        differs = ~np.isclose(values, theirs[key], rtol=1e-5, atol=0)  # Far below a step of a half type.
        assert differs.sum() <= np.ceil(share * values.size), key


@pytest.mark.cpu
@pytest.mark.skipif(not has_cpp_compiler(), reason="it needs a C++ compiler")
@pytest.mark.parametrize("rounding", ["kahan", "stochastic"])
def test_the_loop_in_cpp_and_the_operations_agree_at_the_edges_too(rounding, monkeypatch):
    """Every bfloat16 value loses three eighths, which is exact in float32, so no bit may differ."""
    start, states = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).repeat(5), []
    threads = torch.get_num_threads()
    assert host_adam.loop() is not None
    for loop in (host_adam.loop, lambda: None):
        monkeypatch.setattr(host_adam, "loop", loop)
        model = nn.ParameterList([start.clone()])
        adamw = optim.AdamW(2**-3, weight_decay=3, moments="bfloat16")
        amp = MixedPrecision(model, adamw, without_masters(rounding))
        amp.backward(model[0][2**15 :][:9].sum() * 0)
        torch.set_num_threads(2)
        try:
            assert amp.update().applied
        finally:
            torch.set_num_threads(threads)
        states.append(model[0].detach())
    is_finite = start.isfinite()
    assert torch.equal(states[0].isfinite(), is_finite)
    assert torch.equal(states[0][is_finite], states[1][is_finite])
    assert not torch.equal(states[0][is_finite], start[is_finite])


def test_draws_are_uniform_and_unrelated_across_pages_weights_and_updates():
    model = nn.ParameterList([torch.full((size,), 1.5) for size in (2 * draws.PAGE, draws.PAGE)])
    amp, moves = MixedPrecision(model, optim.SGD(2**-7 / 3), without_masters("stochastic")), []
    for _ in range(40):
        before = torch.cat(list(model)).view(3, -1)[:, :4096]
        amp.step(lambda: sum(p.sum() for p in model))
        moves.append((torch.cat(list(model)).view(3, -1)[:, :4096] != before).float().cpu())
    moves = torch.stack(moves)
    assert moves.mean(2).sub(1 / 3).abs().max() < 0.04  # Five standard deviations, as are the others.
    assert moves.mean(0).std() == pytest.approx((2 / 9 / 40) ** 0.5, rel=0.05)
    for a, b in ((moves[:, 0], moves[:, 1]), (moves[:, 0], moves[:, 2]), (moves[1:, 0], moves[:-1, 0])):
        assert (a * b).mean() == pytest.approx(1 / 9, abs=0.004)


def stalling_loss(policy, moments="float32"):
    """A teacher so near its student that most updates are below half a bfloat16 step."""
    rng = np.random.default_rng(0)
    start = [
        torch.tensor(rng.standard_normal(s) / s[1] ** 0.5).bfloat16().float() for s in ((64, 32), (8, 64))
    ]
    teacher = [w + 0.02 * torch.tensor(rng.standard_normal(w.shape)).float() for w in start]
    x, model = torch.tensor(rng.standard_normal((256, 32))).float(), nn.ParameterList(start)
    target = torch.tanh(x @ teacher[0].T) @ teacher[1].T

    def loss(first, second):
        return ((torch.tanh(x @ first.T) @ second.T).float() - target).square().mean()

    amp = MixedPrecision(model, optim.Adam(5e-5, moments=moments), policy)
    for _ in range(400):
        amp.step(loss, *model)
    return float(loss(*(w.detach().float() for w in model)))


@pytest.mark.long
@pytest.mark.parametrize("moments", ["float32", "bfloat16"])
def test_only_nearest_rounding_stalls(moments):
    full = stalling_loss(Policy("float32"))
    found = {r: stalling_loss(without_masters(r), moments) / full for r in ("nearest", "kahan", "stochastic")}
    assert found["nearest"] > 10
    assert found["kahan"] < 1.03
    assert found["stochastic"] < 1.10
