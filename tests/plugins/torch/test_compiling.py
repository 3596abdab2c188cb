import copy
import functools
import re

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config
from torch.profiler import ProfilerActivity
from torch.utils.checkpoint import checkpoint

from ampbridge import AmpWarning, DynamicScale, MixedPrecision, Policy, SettingError, optim
from ampbridge.conformance.harness import assert_same_state
from ampbridge_torch import devices
from ampbridge_torch.private import compiler
from ampbridge_torch.private.compiler import can_trace_autograd


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


class Awkward(nn.Module):
    """What dynamo hides from a function mode: attributes, iteration, and attention's own projections."""

    def __init__(self):
        super().__init__()
        self.words, self.attention = nn.Embedding(9, 4), nn.MultiheadAttention(4, 2, batch_first=True)
        self.w, self.stack = nn.Parameter(torch.randn(12, 4)), nn.Parameter(torch.randn(2, 4, 4))

    def forward(self, ids):
        x = self.words(ids)
        x = self.attention(x, x, x)[0] @ self.w[4:8].T @ self.w.T[:, 8:]
        for matrix in self.stack:
            x = x.tanh() @ matrix
        return (x @ self.words.weight.T).square().mean()


def trained(model, policy, make_step, *batch, optimizer=lambda model: optim.AdamW(0.01)):
    model = copy.deepcopy(model)
    amp = MixedPrecision(model, optimizer(model), policy)
    step = make_step(amp, model)
    return [float(step(*batch).loss) for _ in range(3)], amp.master_weights()


def eagerly(amp, model):
    return amp.compile(model, "eager")


@pytest.mark.parametrize(
    ("level", "arithmetic"), [long("O1", "exact"), ("O2", "exact"), long("O2", "native")]
)
def test_views_of_weights_round_as_they_do_eagerly(level, arithmetic):
    model, ids = Awkward(), torch.randint(9, (3, 5))
    policy = Policy("float16", level=level, arithmetic=arithmetic, loss_scale=8)
    compiled = trained(
        model, policy, lambda amp, m: amp.compile(m, backend="aot_eager", fullgraph=can_trace_autograd()), ids
    )
    expected = trained(model, policy, eagerly, ids)
    assert compiled[0] == expected[0]
    if arithmetic == "exact":
        np.testing.assert_equal(compiled[1], expected[1])


@pytest.mark.skipif(not can_trace_autograd(), reason="this release cannot trace a backward pass")
def test_one_graph_holds_the_whole_step_whatever_the_scale_rate_and_weight():
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    model, optimizer = nn.Linear(2, 1), optim.AdamW(0.1)
    policy = Policy("float16", loss_scale=DynamicScale(2**17, growth_interval=2), accumulate=2, clip_norm=1)
    amp = MixedPrecision(model, optimizer, policy, scheduler=optim.WarmupCosine(1, 9))
    step = amp.compile(lambda x: model(x).mean(), backend=keep)
    scales = []
    for index in range(12):
        optimizer.lr *= 0.9
        scales.append(float(step(torch.ones(1, 2), weight=index + 1).scale))
    assert scales[1::2] == [2**16, 2**15, 2**15, 2**16, 2**15, 2**15]
    (graph,) = graphs
    for part in ("linear", "autograd.grad", "global_norm", "fused_adam", "copy_"):
        assert re.search(part, graph.code)
    assert not dynamo_config.trace_autograd_ops
    assert not inductor_config.emulate_precision_casts


@pytest.mark.parametrize("half_kernels", [False, True])
def test_a_tensors_attributes_are_its_own_in_a_loop_that_dynamo_gave_up(half_kernels, device, monkeypatch):
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: half_kernels)
    model, seen = nn.Linear(2, 2), []

    def loss_fn(x):
        for _ in range(2):
            torch._dynamo.graph_break()
            seen.append((x.device.type, x.shape, x.T.shape, x.data.shape, (y := model(x)).dtype))
        return y.sum()

    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16"))
    assert amp.compile(loss_fn, backend="eager", fullgraph=False)(torch.ones(3, 2)).applied
    assert seen == [(device.type, (3, 2), (2, 3), (3, 2), torch.bfloat16)] * 2


@pytest.mark.long
def test_batches_of_changing_size_and_a_change_to_eval_mode():
    net, ends = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LayerNorm(4)), []
    data = [torch.randn(size, 4) for size in (3, 5, 7, 6)]
    for options in ({"mode": "eager"}, {"backend": "aot_eager", "fullgraph": can_trace_autograd()}):
        model = copy.deepcopy(net)
        amp = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16", level="O2", arithmetic="exact"))
        step = amp.compile(lambda x, m=model: (m(x) @ m[0].weight.T * x).mean(), **options)
        for x in data:
            model.train(len(x) != 6)
            step(x)
        ends.append(amp.state_dict())
    assert_same_state(*ends)


@pytest.mark.parametrize("fused", [False, True])
def test_torchs_optimizer_after_a_graph_that_shares_or_transposes_gradients(fused):
    model, x = nn.ParameterList([torch.zeros(2, 2) for _ in range(4)]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    optimizer = torch.optim.AdamW(model, 1, eps=1, fused=fused)
    amp = MixedPrecision(model, optimizer, Policy("float16", loss_scale=8))
    amp.compile(
        lambda: ((model[0] + model[1] + model[2].T) * x).sum() + model[3].sum(), backend="aot_eager"
    )()
    for weight, gradient in zip(model, (x, x, x.T, torch.ones(2, 2)), strict=True):
        torch.testing.assert_close(weight.detach(), -gradient / (gradient + 1))


class Block(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.first, self.second, self.call = nn.Linear(4, 4), nn.Linear(4, 4), call

    def forward(self, x):
        return self.call(self.second, self.first(x)).square().mean()


def with_a_break(layer, x):
    return layer(x if x.sum() > 0 else -x)


def recomputed(layer, x):
    return checkpoint(lambda h: layer(h).tanh(), x, use_reentrant=False)


@pytest.mark.parametrize(
    ("call", "arithmetic"),
    [
        (with_a_break, "exact"),
        long(with_a_break, "native"),
        long(recomputed, "exact"),
        (recomputed, "native"),
    ],
)
def test_graph_breaks_and_recomputation(call, arithmetic, recwarn):
    model, x = Block(call), torch.randn(3, 4)
    policy = Policy("float16", level="O2", arithmetic=arithmetic, loss_scale=8, deny_layers="first")
    options = {"backend": "aot_eager"} | ({} if can_trace_autograd() else {"fullgraph": False})
    compiled = trained(model, policy, lambda amp, m: amp.compile(m, **options), x)
    assert ["one graph" in str(w.message) for w in recwarn if w.category is AmpWarning] == [True] * (
        call is with_a_break and can_trace_autograd()
    )
    expected = trained(model, policy, eagerly, x)
    assert compiled[0] == expected[0]
    np.testing.assert_allclose(compiled[1]["second.weight"], expected[1]["second.weight"], rtol=1e-6)


def chain(layer, x):
    for _ in range(20):
        x = x + 0.0007
    return layer(x)


OWN_WAYS = {
    "amp.compile": lambda amp, model: amp.compile(model),
    "their compiled model": lambda amp, model: lambda x, f=torch.compile(model): amp.step(f, x),  # noqa: B008
    "their compiled step": lambda amp, model: torch.compile(lambda x: amp.step(model, x)),
}


@functools.cache
def inductor_can_keep_roundings():
    """Before torch 2.13 its CPU kernels drop a rounding between two fused operations, whatever it is told."""
    x, add = torch.ones(64, dtype=torch.float16), lambda x: x + 0.0003 + 0.0003 + 0.0003
    return torch.equal(torch.compile(add, options={"emulate_precision_casts": True})(x), add(x))


@pytest.mark.long
@pytest.mark.not_simulated("inductor")
@pytest.mark.parametrize("way", OWN_WAYS)
def test_inductor_keeps_the_roundings_whoever_calls_it(way):
    model, x, policy = Block(chain), torch.randn(3, 4), Policy("float16", level="O2", loss_scale=8)
    expected = pytest.approx(trained(model, policy, eagerly, x)[0], rel=1e-6)
    losses = trained(model, policy, OWN_WAYS[way], x)[0]
    if losses != expected and not inductor_can_keep_roundings():
        pytest.skip("this release's inductor ignores emulate_precision_casts on this device")
    assert losses == expected


def test_without_a_traced_backward_pass_the_loss_function_is_compiled_and_one_graph_is_refused(monkeypatch):
    monkeypatch.setattr(compiler, "can_trace_autograd", lambda: False)
    model, x, graphs = Block(chain), torch.randn(3, 4), []
    policy = Policy("float16", level="O2", arithmetic="exact", loss_scale=8)

    def keep(graph, inputs):
        graphs.append(graph.code)
        return graph

    with pytest.raises(SettingError, match="fullgraph=True is refused.* needs torch 2.11 or later"):
        trained(model, policy, lambda amp, m: amp.compile(m, backend=keep, fullgraph=True), x)
    with pytest.warns(AmpWarning, match="Only the loss function can be compiled"):
        compiled = trained(model, policy, lambda amp, m: amp.compile(m, backend=keep), x)
    np.testing.assert_equal(compiled, trained(model, policy, eagerly, x))
    assert "linear" in "".join(graphs)


def test_without_a_cpp_compiler_it_says_so_and_still_compiles(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    model = nn.Linear(1, 1).cpu()
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16"))
    with pytest.warns(AmpWarning, match="aot_eager"):
        step = amp.compile(lambda x: (model(x).sum(), torch.compiler.is_compiling()))
    assert step(torch.ones(1, device="cpu")).extras is True


@pytest.mark.cpu
@pytest.mark.parametrize("backend", ["aot_eager", long("inductor")])
@pytest.mark.parametrize(
    "settings", [{"deny_ops": "activation"}, long({"fp8": "mx", "half_layers": "0"}), long({})], ids=str
)
def test_the_users_compiled_model_is_cast_once_and_may_be_profiled(backend, settings, monkeypatch):
    """The mode also sees the calls of the graph that it was traced into."""
    monkeypatch.setattr(devices, "cpu_capabilities", lambda: {"avx512_bf16": True})
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(3, 4)
    policy = Policy("bfloat16", level="O2", **settings)

    def profiled(forward):
        def make_step(amp, model):
            own = forward(model)
            return lambda x: amp.step(lambda: own(x).float().square().mean())

        with torch.profiler.profile(record_shapes=True, activities=[ProfilerActivity.CPU]) as profile:
            losses = trained(model, policy, make_step, x)[0]
        events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        types = [event.dtypes()[0] for event in events if event.name() in ("aten::mm", "aten::addmm")]
        return losses, set(types[-10:])  # The first are the compiler's.

    losses, types = profiled(functools.partial(torch.compile, backend=backend))
    assert losses == pytest.approx(profiled(lambda model: model)[0], rel=1e-6)
    assert types == {"c10::BFloat16"}
