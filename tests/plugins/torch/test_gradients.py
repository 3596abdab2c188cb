"""The scaled gradients on the parameters, and runs that share a model or a process."""

import copy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from ampbridge import AmpError, AmpWarning, MixedPrecision, Policy, optim
from ampbridge_torch.private.compiler import can_trace_autograd

POLICY = Policy("float16", loss_scale=128)


def after_backward(model, optimizer=None):
    amp = MixedPrecision(model, optimizer or optim.SGD(0.1), POLICY)
    with amp.autocast():
        loss = model(torch.ones(2, 3)).sum()
    amp.backward(loss)
    return amp


@pytest.mark.parametrize(
    "edit",
    [
        lambda p: p.grad.data.clamp_(-1, 1),
        lambda p: p.grad.data[0].zero_(),
        lambda p: setattr(p.grad, "data", p.grad.clamp(-1, 1)),
        lambda p: nn.utils.clip_grad_value_(p, 1),
        lambda p: nn.utils.clip_grad_norm_(p, 1),
    ],
)
def test_an_edit_of_a_scaled_gradient_is_refused(edit):
    model = nn.Linear(3, 1)
    amp, before = after_backward(model), copy.deepcopy(model.state_dict())
    edit(model.weight)
    with pytest.raises(AmpError, match="'weight' was changed"):
        amp.update()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class OldStyle(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad.data


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor, OldStyle])
@pytest.mark.parametrize("given", [True, False], ids=["the run's", "another"])
def test_a_leftover_optimizer_step_is_refused_before_it_does_harm(kind, given):
    model = nn.Linear(3, 1)
    optimizer, before = kind(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    amp = after_backward(model, optimizer if given else None)
    with pytest.raises(AmpError, match="remove your own call"):
        optimizer.step()
    for block in (amp.autocast(), model.weight.device):
        with block, pytest.raises(AmpError, match="remove your own call"):
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert amp.update().applied


def test_a_scaled_gradient_may_be_read_and_copied():
    model = nn.Linear(3, 1)
    amp = after_backward(model)
    gradient = model.bias.grad
    assert [
        gradient.item(),
        gradient.data.norm(),
        copy.deepcopy(model).bias.numel(),
        copy.deepcopy(gradient),
    ] == [256, 256, 1, 256]
    assert amp.update().applied


@pytest.mark.parametrize("late", [False, True])
def test_a_hook_that_would_see_scaled_gradients_gets_one_warning(late):
    for policy, count in ((POLICY, 1), (Policy("bfloat16"), 0)):
        model = nn.Linear(3, 1)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", AmpWarning)
            amp = MixedPrecision(model, optim.SGD(), policy) if late else None
            model.bias.register_hook(lambda gradient: None)
            amp = amp or MixedPrecision(model, optim.SGD(), policy)
            assert len(caught) == count * (not late)
            for _ in range(2):
                amp.step(lambda model=model: model(torch.ones(3)).sum())
        assert ["hook on 'bias'" in str(warning.message) for warning in caught] == [True] * count


@pytest.mark.skipif(not can_trace_autograd(), reason="this release always runs the backward pass eagerly")
def test_a_compiled_step_calls_a_hook_that_is_added_later():
    model = nn.Linear(3, 1)
    amp = MixedPrecision(model, optim.SGD(1), Policy("bfloat16"))
    step, whole = (amp.compile(model, backend="eager", **more) for more in ({}, {"fullgraph": True}))
    step(torch.ones(3))
    before = model.bias.item()
    model.bias.register_hook(lambda gradient: gradient * 3)
    step(torch.ones(3))
    assert model.bias.item() == pytest.approx(before - 3)
    with pytest.raises(AmpError, match="hook on 'bias'"):
        whole(torch.ones(3))


def test_a_fused_optimizers_hook_sees_unscaled_gradients():
    model, seen = nn.Linear(3, 1), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer.register_step_pre_hook(lambda *_: seen.append(model.bias.grad.item()))
    after_backward(model, optimizer).update()
    assert seen == [2]


def test_a_parameter_outside_the_model_gets_a_warning():
    model, temperature = nn.Linear(3, 1), nn.Parameter(torch.ones(1))
    with pytest.warns(AmpWarning, match=r"shape \(1,\) that is not in the model"):
        MixedPrecision(model, optim.SGD(), POLICY).step(lambda: model(torch.ones(3)) / temperature)


@pytest.mark.parametrize(
    "average",
    [
        lambda k, q: nn.utils.vector_to_parameters(
            0.999 * nn.utils.parameters_to_vector(k) + 0.001 * nn.utils.parameters_to_vector(q), k
        ),
        lambda k, q: torch._foreach_copy_(
            k, torch._foreach_add(torch._foreach_mul(k, 0.999), q, alpha=0.001)
        ),
    ],
    ids=["vectors", "lists"],
)
def test_a_teachers_average_over_all_parameters_reads_the_masters(average):
    student, teacher = nn.Linear(3, 4), nn.Linear(3, 4).requires_grad_(False)
    pairs = zip(teacher.parameters(), student.parameters(), strict=True)
    expected = [0.999 * k + 0.001 * q.detach() for k, q in pairs]

    def loss_fn():
        with torch.no_grad():
            average(list(teacher.parameters()), list(student.parameters()))
        return student(torch.ones(3)).sum()

    MixedPrecision([student, teacher], optim.SGD(), Policy("bfloat16", level="O2")).step(loss_fn)
    torch.testing.assert_close(list(teacher.parameters()), expected, rtol=0, atol=1e-7)


def test_two_runs_on_one_model_each_keep_their_own_layer_lists():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    first, second = (MixedPrecision(model, optim.SGD(), Policy("bfloat16", deny_layers=[n])) for n in "01")

    def types(amp):
        with amp.autocast():
            return [layer(torch.ones(3)).dtype for layer in model]

    assert types(first) == types(second)[::-1] == [torch.float32, torch.bfloat16]
    first.export()
    assert types(second) == [torch.bfloat16, torch.float32]


def test_runs_in_threads_have_the_bits_that_they_have_alone(device):
    def train(model, policy, whole):
        optimizer = optim.AdamW(0.01) if whole else torch.optim.AdamW(model.parameters(), 0.01)
        amp, x = MixedPrecision(model, optimizer, policy), torch.arange(24.0, device=device).view(8, 3).cos()
        for _ in range(40):
            if whole:
                amp.step(lambda: model(x).square().mean())
                continue
            with amp.autocast():
                loss = model(x).square().mean()
            amp.backward(loss)
            amp.update()
        return model.state_dict()

    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    settings = [(POLICY, True), (Policy("bfloat16", level="O2"), False), (POLICY, False)]
    jobs = [(copy.deepcopy(model), *pair) for pair in settings]
    alone, interval = [train(*copy.deepcopy(job)) for job in jobs], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(lambda job: train(*job), jobs))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(together, alone, rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"backend": "eager"}, {"backend": "aot_eager"}], ids=str)
def test_an_error_inside_a_compiled_step_undoes_it(options):
    model = nn.ModuleList([nn.BatchNorm1d(3), nn.Embedding(2, 3)])
    amp, x = MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16", accumulate=2)), torch.randn(4, 3)
    step = amp.compile(
        lambda x, ids: (model[0](x) * model[1](ids)).sum(), fullgraph=can_trace_autograd(), **options
    )
    step(x, torch.tensor([1]))
    before = amp.state_dict()
    with pytest.raises(IndexError):
        step(x * torch.nan, torch.tensor([5]))
    after = amp.state_dict()
    assert before.pop("header") == after.pop("header")
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert step(x, torch.tensor([1])).applied
