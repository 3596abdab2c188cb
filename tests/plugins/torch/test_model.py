"""The model stays an ordinary torch model, and mistakes around it are refused."""

import copy
import inspect
import io
import threading

import numpy as np
import pytest
import torch
from torch import nn

from ampbridge import AmpError, Logger, MixedPrecision, Policy, SettingError, optim
from ampbridge.training.alarms import Alarms

O2 = Policy("float16", level="O2", loss_scale=8)
NO_MASTERS = Policy("float16", level="O2", loss_scale=8, master_weights=False)


def net():
    return nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 1))


def loss_of(model):
    return lambda: model(torch.arange(6.0).view(2, 3)).square().mean()


@pytest.mark.parametrize(("policy", "dtype"), [(O2, torch.float32), (NO_MASTERS, torch.float16)])
def test_only_a_run_without_masters_stores_half_weights_and_export_undoes_it(policy, dtype):
    model = net()
    parameters, attributes = list(model.parameters()), [set(vars(m)) for m in model.modules()]
    optimizer = torch.optim.Adam(model.parameters())
    amp = MixedPrecision(model, optimizer, policy)
    assert [p.dtype for p in parameters] == [dtype] * 2 + [torch.float32] * 2 + [dtype] * 2
    assert list(inspect.signature(model.forward).parameters) == ["input"]
    amp.step(loss_of(model))
    masters = amp.master_weights()
    amp.export()
    np.testing.assert_equal({k: p.detach().cpu().numpy() for k, p in model.named_parameters()}, masters)
    assert [set(vars(m)) for m in model.modules()] == attributes
    assert all(a is b for a, b in zip(optimizer.param_groups[0]["params"], parameters, strict=True))
    loss_of(model)().backward()
    optimizer.step()
    assert {float(optimizer.state[p]["step"]) for p in parameters} == {2}


def saved_whole(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_whole])
@pytest.mark.parametrize("policy", [O2, NO_MASTERS], ids=["masters", "no masters"])
def test_a_copy_works_and_does_not_follow_the_original(policy, duplicate):
    model = net()
    amp = MixedPrecision(model, optim.SGD(0.1), policy)
    twin, before = duplicate(model), loss_of(model)().item()
    amp.step(loss_of(model))
    assert loss_of(twin)().item() == before != loss_of(model)().item()
    second = MixedPrecision(twin, optim.SGD(0.1), O2)
    assert second.step(loss_of(twin)).applied
    second.export()
    assert twin[0].weight.dtype == torch.float32


@pytest.mark.parametrize("master_weights", [True, False])
def test_a_model_that_is_already_half(master_weights):
    model, x = (
        nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.LayerNorm(3)).half(),
        torch.randn(4, 3).half(),
    )
    with pytest.raises(SettingError, match="is float16.*level='O2'"):
        MixedPrecision(model, optim.SGD(), Policy("bfloat16", level="O2"))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    amp = MixedPrecision(
        model, optimizer, Policy("float16", level="O2", loss_scale=8, master_weights=master_weights)
    )
    losses = [float(amp.step(lambda: (model(x) * x).mean()).loss) for _ in range(5)]
    assert losses[-1] < losses[0]
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float32}
    amp.export()
    assert model(x).dtype == torch.float16


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda m: (nn.LazyLinear(2), optim.SGD()), "not built"),
        (lambda m: (nn.Linear(1, 1).double(), optim.SGD()), "float64"),
        (lambda m: (nn.DataParallel(nn.Linear(1, 1)), optim.SGD()), "DataParallel"),
        (lambda m: (m, torch.optim.LBFGS(m.parameters())), "closure"),
        (lambda m: (m, torch.optim.SGD(net().parameters())), "not in the model"),
        (lambda m: (m, torch.optim.SGD), "optimizer is"),
    ],
)
def test_a_refused_set_up_leaves_the_model_alone(make, cause):
    model = net()
    with pytest.raises(SettingError, match=cause):
        MixedPrecision(*make(model), NO_MASTERS)
    assert model[0].weight.dtype == torch.float32
    assert "forward" not in vars(model)


def test_a_second_run_needs_the_first_to_end():
    model = net()
    first = MixedPrecision(model, optim.SGD(), O2)
    with pytest.raises(SettingError, match="export"):
        MixedPrecision(model, optim.SGD(), O2)
    first.export()
    assert MixedPrecision(model, optim.SGD(), O2).step(loss_of(model)).applied


def test_gradients_that_ampbridge_did_not_scale_are_never_applied():
    model = net()
    amp, loss = MixedPrecision(model, optim.SGD(0.1), Policy("float16", loss_scale=8)), loss_of(model)
    before = amp.master_weights()
    loss().backward()
    with pytest.raises(AmpError, match="amp.backward"):
        amp.update()
    with pytest.raises(AmpError, match="never scaled"):
        amp.step(loss)
    for meddle in (
        lambda: loss().backward(),
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1),
        model.zero_grad,
    ):
        with amp.autocast():
            amp.backward(loss())
        meddle()
        with pytest.raises(AmpError, match="changed after amp.backward"):
            amp.update()
    np.testing.assert_equal(amp.master_weights(), before)
    assert amp.step(loss).applied
    assert all(p.grad is None for p in model.parameters())


def test_a_generator_and_a_discriminator_with_a_run_each():
    generator, critic = nn.Linear(3, 3), net()
    runs = [MixedPrecision(model, optim.SGD(0.1), O2) for model in (generator, critic)]
    x, before = torch.randn(4, 3), runs[1].master_weights()
    assert runs[0].step(lambda: critic(generator(x)).mean()).applied
    np.testing.assert_equal(runs[1].master_weights(), before)
    assert runs[1].step(lambda: -critic(generator(x)).mean()).applied
    assert runs[0].step(lambda: critic(generator(x)).mean()).applied


def test_two_losses_from_one_forward_pass():
    model = nn.Linear(1, 2, bias=False)
    amp = MixedPrecision(model, optim.SGD(), O2)
    with amp.autocast():
        first, second = model(torch.tensor([1.0]))
    amp.backward(first * 3, retain_graph=True)
    amp.backward(second * 4)
    assert float(amp.update().grad_norm) == 5


def test_autocast_is_local_to_its_thread_and_leaves_nothing_behind():
    model, types = net(), []
    amp = MixedPrecision(model, optim.SGD(), Policy("float16", arithmetic="exact"))

    def fail():
        thread = threading.Thread(target=lambda: types.append((torch.ones(1, 1) @ torch.ones(1, 1)).dtype))
        thread.start()
        thread.join()
        types.append(loss_of(model)().dtype)
        raise KeyError

    with pytest.raises(KeyError):
        amp.step(fail)
    assert [*types, loss_of(model)().dtype] == [torch.float32, torch.float64, torch.float32]
    assert not torch.is_autocast_enabled("cpu")


def test_a_report_holds_plain_values_and_no_graph():
    model = net()
    amp = MixedPrecision(model, optim.SGD(), O2)
    report = amp.step(lambda: (loss_of(model)(), {"outputs": [model(torch.ones(3))]}))
    assert not report.loss.requires_grad
    assert not report.extras["outputs"][0].requires_grad
    assert type(report.loss + 1) is torch.Tensor
    assert f"{report.scale:.1f} {report.applied}" == "8.0 True"
    assert report.scale.item() == copy.deepcopy(report.scale) == np.asarray(report.scale.cpu()) == 8
    report.scale.zero_()
    report.applied.zero_()
    again = amp.step(loss_of(model))
    assert (float(again.scale), bool(again.applied)) == (8, True)


def test_the_logger_reads_a_report_only_when_it_prints(monkeypatch):
    model, reads = net(), []
    report = MixedPrecision(model, optim.SGD(), O2).step(loss_of(model))
    monkeypatch.setattr(Alarms, "_announce", lambda self, counts: reads.append(counts))
    logger = Logger(every=3, file=io.StringIO())
    counts = [(logger.log(report, samples=2), len(reads))[1] for _ in range(5)]
    assert counts == [0, 0, 5, 5, 5]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_layer_is_refused_by_name():
    model = nn.Sequential(nn.Linear(2, 2), torch.jit.script(nn.Linear(2, 2)))
    with pytest.raises(SettingError, match="'1' is TorchScript"):
        MixedPrecision(model, optim.SGD(), O2)
