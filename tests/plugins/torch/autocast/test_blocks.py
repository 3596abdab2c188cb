"""Blocks that cast through kernels, as on a device with half kernels. Every CPU can run these tiny models so."""

import copy
import runpy
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from ampbridge import AmpWarning, MixedPrecision, Policy, optim
from ampbridge.conformance.harness import assert_same_state
from ampbridge_torch.autocast.blocks import FIRST_WATCHED, WATCH_EVERY
from ampbridge_torch.private.tensors import function_modes

CURES = runpy.run_path(str(Path(__file__).with_name("test_cures.py")))
TRANSFORMS = runpy.run_path(str(Path(__file__).with_name("test_transforms.py")))["USES"]
identity = CURES["identity"]
FLOAT16, BFLOAT16 = Policy("float16", loss_scale=1), Policy("bfloat16", level="O2")
policies = pytest.mark.parametrize("policy", [FLOAT16, BFLOAT16], ids=["float16", "bfloat16"])


@pytest.fixture(autouse=True)
def half_kernels(monkeypatch):
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: True)


def run(model, policy=BFLOAT16):
    return MixedPrecision(model, optim.SGD(0), policy)


def results(amp, loss_fns):
    """The loss and the gradients of each function. One line begins all the blocks."""
    found = []
    for loss_fn in loss_fns:
        with amp.autocast():
            loss = loss_fn()
        amp.backward(loss)
        found.append({"loss": loss.detach(), **{k: g.clone() for k, g in amp.gradients().items()}})
        amp.update()
    return found


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)


@pytest.mark.cpu
def test_once_it_has_been_watched_a_transformer_meets_only_our_kernel_for_attention_in_its_layers():
    def calls(layers):
        model, x, seen = nn.Sequential(*[encoder() for _ in range(layers)]), torch.randn(2, 4, 8), []
        amp, outer = run(model), function_modes()

        def note(frame, event, _):
            if event == "call" and frame.f_globals["__name__"].startswith("ampbridge_torch.autocast"):
                seen.append(frame.f_code.co_name)

        def loss_fn():
            seen[:] = [mode for mode in function_modes() if mode not in outer]
            sys.setprofile(note)
            return model(x).mean()

        try:
            for _ in range(12):  # The kernels that earlier tests needed go after some blocks.
                amp.step(loss_fn)
        finally:
            sys.setprofile(None)
        assert all(isinstance(name, str) for name in seen)
        return seen.count("kernel")

    assert calls(4) - calls(1) == 3


def in_island(model, x):
    h = model[0](x)
    with torch.autocast(x.device.type, enabled=False):
        return model[2](h)


def assigned_mask(model, x):
    scores = model(x)
    scores[torch.ones(3, 4, dtype=torch.bool).triu()] = -1e9
    return scores.softmax(-1)[:, 0]


def gated(model, x):
    return model[2](model[0](x) * model[0](x).sigmoid())


def attention(model, x):
    mask = torch.full((3, 3), torch.finfo(torch.float32).min).triu()
    return F.scaled_dot_product_attention(*[model(x)[None, None]] * 3, attn_mask=mask)


def recomputed(use, reentrant):
    return lambda model, x: checkpoint(use, model, x.clone().requires_grad_(), use_reentrant=reentrant)


USES = {
    "an island": in_island,
    "an assigned mask": assigned_mask,
    "a gate": gated,
    "a mask in attention": attention,
    "a norm": lambda model, x: F.layer_norm(model(x), (4,), model(x)[0]),
    "a buffer for the result": lambda model, x: model(torch.mm(x, x.T @ x, out=torch.empty(3, 4))),
}
USES |= {f"{name}, recomputed {how}": recomputed(use, how) for name, use in USES.items() for how in (0, 1)}


@policies
@pytest.mark.parametrize("use", [*USES.values(), *TRANSFORMS.values()], ids=[*USES, *TRANSFORMS])
def test_a_block_has_the_same_bits_whether_or_not_it_is_watched(use, policy):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.randn(3, 4)
    first, *_, last = results(
        run(model, policy), [lambda: use(model, x).float().square().sum()] * (FIRST_WATCHED + 1)
    )
    assert all(tensor.isfinite().all() for tensor in first.values())
    torch.testing.assert_close(last, first, rtol=0, atol=0)


HIDE = [[False, True], [True, True]]
LATE = {
    name: use
    for name, use in CURES["NO_KERNEL"].items()
    if name not in ("a sparse matrix", "an imaginary number")
}
LATE |= {name: lambda h, use=use: use(h[:1, :1]).mean() for name, use in CURES["REPEATS"].items()}
LATE |= {name: lambda h, use=use: use(h[:1, :1] * 5) for name, use in CURES["PROBABILITIES"].items()}
LATE |= {
    "masked_fill": lambda h: h.masked_fill(torch.tensor(HIDE), -1e9).softmax(1)[1, 0],
    "a product as a mask": lambda h: (h + torch.tensor(HIDE).to(h.dtype) * -1e9).softmax(1)[1, 0],
    "a mask added in place": lambda h: h.add_(torch.tensor(HIDE) * -1e9).softmax(1)[1, 0],
    "a large sum": lambda h: (h.abs() * 30_000).sum() / 30_000,
    "a large square": lambda h: (h * 300).pow(2).mean() / 300**2,
    "a gate": lambda h: (h * h.sigmoid()).mean(),
}


@policies
def test_a_rule_holds_in_the_first_block_that_needs_it(policy):
    x, differing = torch.tensor([[2.0, 0.5], [-1.0, 1.5]]), []
    for name, use in LATE.items():
        model = identity(2)
        usual, loss_fn = (lambda model=model: model(x).max()), (lambda model=model, use=use: use(model(x)))
        late = results(run(model, policy), [usual] * FIRST_WATCHED + [loss_fn])[-1]
        twin = identity(2)
        (at_once,) = results(run(twin, policy), [lambda twin=twin, use=use: use(twin(x))])
        if not all(torch.equal(late[key], at_once[key]) for key in late):
            differing.append(name)
    assert differing == []


def late_steps(amp, usual, late, count=1):
    return [amp.step(loss_fn) for loss_fn in [usual] * 12 + [late] * count][-count:]


def test_a_step_that_fails_for_want_of_a_kernel_runs_again_with_a_warning():
    model, x = nn.Sequential(identity(4), nn.Tanh(), identity(4)), torch.ones(3, 4)
    with pytest.warns(AmpWarning, match="called again") as caught:
        reports = late_steps(run(model), lambda: model(x).mean(), lambda: in_island(model, x).mean(), 4)
    assert ([float(report.loss) for report in reports], len(caught)) == ([1] * 4, 1)


@policies
@pytest.mark.filterwarnings("ignore:The model has taken a new path")
def test_a_late_imaginary_number_gives_float32s_value(policy):
    """From torch 2.14 bfloat16 has a complex type of its own, with few kernels. The step then runs again."""
    model, x, use = identity(2), torch.tensor([[2.0, 0.5]]), CURES["NO_KERNEL"]["an imaginary number"]
    (report,) = late_steps(run(model, policy), lambda: model(x).mean(), lambda: use(model(x)))
    assert float(report.loss) == pytest.approx(float(use(x)), rel=1e-5)


def test_a_late_mask_that_is_assigned_costs_at_most_one_step():
    model, x = identity(4), torch.ones(3, 4)
    amp, late = run(model, FLOAT16), lambda: assigned_mask(model, x).sum()
    reports = late_steps(amp, lambda: model(x).mean(), late, FIRST_WATCHED + 3)
    assert [float(report.loss) for report in reports[1:]] == [1.75] * (FIRST_WATCHED + 2)


class OwnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.t(), x.t() @ gradient


RARE = {
    "an island": in_island,
    "an assigned mask": assigned_mask,
    "a derivative of its own": lambda model, x: OwnProduct.apply(model[0](x), model[2].weight),
}


@pytest.mark.parametrize("path", RARE.values(), ids=RARE)
def test_a_path_that_is_seldom_taken_fails_at_most_once(path):
    model, x, failures = nn.Sequential(identity(4), nn.Tanh(), identity(4)), torch.ones(3, 4), []
    amp = run(model, FLOAT16)
    for step in range(20):
        try:
            with amp.autocast():
                loss = (path(model, x) if step % 5 == 4 else model(x)).float().mean()
            amp.backward(loss)
            failures += [step] * bool(amp.update().skipped)
        except RuntimeError:
            failures.append(step)
    assert failures in ([], [4])


@pytest.mark.filterwarnings("ignore:The model has taken a new path")
@pytest.mark.parametrize(
    "path", [in_island, attention, lambda m, x: m(m(m(x)))], ids=["rerun", "mask", "reuse"]
)
def test_a_run_that_takes_a_new_path_late_resumes_with_the_same_bits(path):
    def train(state, steps):
        torch.manual_seed(0)
        first = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))
        model = nn.Sequential(first, nn.Tanh(), nn.Linear(4, 4))
        amp = MixedPrecision(model, optim.AdamW(0.01), Policy("bfloat16"))
        if state is not None:
            amp.load_state_dict(state)
        for step in steps:
            torch.manual_seed(step)
            use = path if step >= 14 else lambda model, x: model(x)
            amp.step(lambda use=use: use(model, torch.randn(3, 4)).float().square().mean())
        return amp.state_dict()

    whole = train(None, range(17))
    assert_same_state(train(train(None, range(14)), range(14, 17)), whole)


def test_a_teacher_outside_the_run_is_not_fused_past_the_casts_either():
    teacher, x, amp, found = encoder().eval(), torch.randn(2, 4, 8), run(identity(1)), []
    for _ in range(FIRST_WATCHED + 1):
        with torch.no_grad(), amp.autocast():
            found.append(teacher(x))
    assert torch.equal(found[-1], found[0])


def test_an_island_keeps_the_type_of_a_frozen_half_weight():
    """peft adds its update to the experts' weights so, and refuses any other type."""
    model, x = (
        nn.Sequential(identity(2).bfloat16().requires_grad_(False), identity(2)),
        torch.ones(2, 2).bfloat16(),
    )
    with run(model).autocast(), torch.autocast(x.device.type, enabled=False):
        assert torch.addmm(model[0].weight, x, x).dtype == torch.bfloat16


def test_blocks_are_watched_again_now_and_then_and_at_each_new_line():
    amp, outer, watched = run(identity(1)), len(function_modes()), []
    for index in range(WATCH_EVERY + 2):
        with amp.autocast():
            watched += [index] * (len(function_modes()) - outer)
    with amp.autocast():
        assert len(function_modes()) == outer + 1
    assert watched == [*range(FIRST_WATCHED), WATCH_EVERY]


WRITES = {
    "in place": lambda w: w.mul_(2),
    "through data": lambda w: w.data.mul_(2),
    "through a view of data": lambda w: w.data[0].copy_(w[0] * 2),
    "by index": lambda w: w.data.__setitem__(torch.tensor([0]), w * 2),
    "new data": lambda w: setattr(w, "data", w * 2),
    "as out": lambda w: torch.mul(w, 2, out=w.data),
    "in a list": lambda w: torch._foreach_mul_([w.data], 2),
    "by init": lambda w: nn.init.constant_(w.data, w.item() * 2),
}


@pytest.mark.parametrize("has_kernels", [True, False])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_weight_that_is_written_between_two_uses_is_cast_again(write, has_kernels, monkeypatch):
    monkeypatch.setattr("ampbridge_torch.model.has_half_kernels", lambda *_: has_kernels)
    model, x = identity(1), torch.ones(1, 1)

    def loss_fn(writes):
        first = model(x).detach()
        with torch.no_grad():
            writes and write(model.weight)
        return model(x).sum() / first.sum()

    steps = [lambda writes=writes: loss_fn(writes) for writes in [True, *[False] * FIRST_WATCHED, True]]
    assert [float(found["loss"]) for found in results(run(model), steps)] == [2, *[1] * FIRST_WATCHED, 2]


def test_a_copy_that_was_made_without_a_gradient_is_not_used_for_one():
    model, x = identity(1), torch.ones(1, 1)

    def loss_fn():
        with torch.no_grad():
            model(x)
        return model(x).sum()

    assert [float(found["weight"]) for found in results(run(model), [loss_fn] * 4)] == [1] * 4


@pytest.mark.filterwarnings("ignore:torch .* cannot put a backward pass")
def test_a_gate_that_is_compiled_after_eager_steps_gives_their_results():
    model, x = identity(2), torch.tensor([[2.0, 0.5]])

    def loss_fn():
        h = model(x)
        gated = h * h.sigmoid()
        return gated.sum(), (gated, h.sigmoid())

    amp = run(model)
    eager = [amp.step(loss_fn) for _ in range(FIRST_WATCHED + 1)][-1]
    compiled = amp.compile(loss_fn, backend="aot_eager")()
    assert [tensor.dtype for tensor in compiled.extras] == [torch.bfloat16, torch.float32]
    assert all(map(torch.equal, compiled.extras, eager.extras))


def test_a_hook_on_a_gate_gets_its_gradient():
    model, seen = identity(1), []

    def loss_fn():
        h = model(torch.full((1, 1), 3.0))
        (gate := h.sigmoid()).register_hook(seen.append)
        return (h * gate).sum()

    run(model).step(loss_fn)
    assert [float(gradient) for gradient in seen] == [3]


def test_other_threads_and_later_code_get_torchs_own_autocast(device):
    x, found = torch.ones(2, dtype=torch.bfloat16), []

    def plain():
        with torch.autocast(device.type, torch.bfloat16):
            found.append(x.sigmoid().dtype)

    with run(identity(1)).autocast():
        assert x.sigmoid().dtype == torch.float32
        thread = threading.Thread(target=plain)
        thread.start()
        thread.join()
    plain()
    assert found == [torch.bfloat16] * 2


def test_a_transformer_that_is_evaluated_is_never_fused_past_the_casts():
    model, x = encoder().eval(), torch.randn(2, 4, 8)
    amp, found = run(model), []
    for _ in range(FIRST_WATCHED + 1):
        with torch.no_grad(), amp.autocast():
            found.append(model(x))
    assert torch.equal(found[-1], found[0])
    assert not torch.equal(found[0], model(x))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_operators_that_take_functions_pass_our_key():
    model, x = identity(16), torch.randn(1, 1, 4, 16)
    with torch.no_grad(), run(model).autocast():
        h = model(x)
        found = flex_attention(h, h, h)
    torch.testing.assert_close(found.float(), F.scaled_dot_product_attention(x, x, x), rtol=0, atol=0.05)


@pytest.mark.parametrize("first_compiled", [0, FIRST_WATCHED + 1])
def test_a_users_own_compiled_layer_gets_the_rules_from_its_first_call(first_compiled):
    model = nn.Sequential(identity(1), nn.Sigmoid(), identity(1))
    nn.init.constant_(model[2].weight, 1025)
    x, graphs = torch.full((1, 1), 8.0), []
    expected = model(x).item()

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(copy.copy(model), backend=count, fullgraph=True)
    calls = [model] * first_compiled + [compiled] * (FIRST_WATCHED + 2)
    amp = run(model, Policy("bfloat16", deny_layers="2"))
    found = results(amp, [lambda call=call: call(x).sum() for call in calls])
    assert [float(step["loss"]) for step in found] == pytest.approx([expected] * len(calls), rel=1e-6)
    assert first_compiled or len(graphs) == 1


def test_a_compiled_gate_stays_half_and_is_not_compiled_again_after_a_graph_break():
    model, x, graphs = identity(2), torch.ones(1, 2), []

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    def gated(x):
        h = model(x)
        first = h * h.sigmoid()[:, :1].expand_as(h)
        torch._dynamo.graph_break()
        return first * first.sigmoid()

    amp, compiled = run(model), torch.compile(gated, backend=count)
    reports = [amp.step(lambda: (lambda y: (y.sum(), y))(compiled(x))) for _ in range(4)]
    assert ({report.extras.dtype for report in reports}, len(graphs)) == ({torch.bfloat16}, 2)
