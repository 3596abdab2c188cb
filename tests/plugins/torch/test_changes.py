"""What people do to a torch model during a run. torch's own float32 loop is the reference."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.optim import lr_scheduler

import ampbridge
from ampbridge import AmpError, AmpWarning, MixedPrecision, Policy, SettingError, optim
from ampbridge.comparison.compare import compare_files


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 2))


def loss_of(model):
    return model(torch.arange(12.0).view(4, 3).cos()).square().mean()


def thaw(model, optimizer):
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.01})


def insert(model, optimizer):
    model.insert(2, nn.Linear(4, 4))  # The later layers get other names.
    optimizer.add_param_group({"params": model[2].parameters()})


def replace_and_add(model, optimizer):
    model[3] = nn.Linear(4, 5)
    optimizer.add_param_group({"params": model[3].parameters(), "lr": 0.01})


def spectral(model, optimizer):
    parametrizations.spectral_norm(model[2])


CHANGES = {
    "thaw": thaw,
    "insert": insert,
    "replace": replace_and_add,
    "remove": lambda model, _: model.pop(2),
    "prune": lambda model, _: prune.l1_unstructured(model[2], "weight", 0.5),
    "spectral norm": spectral,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_trains_as_in_a_plain_loop(change):
    states = []
    for plain in (True, False):
        model = net()
        optimizer = torch.optim.AdamW(model[1:].parameters(), 0.05, fused=True)
        amp = None if plain else MixedPrecision(model, optimizer, Policy("float32"))
        for step in range(6):
            if step == 3:
                change(model, optimizer)
            if plain:
                loss_of(model).backward()
                optimizer.step()
                optimizer.zero_grad()
            else:
                amp.step(loss_of, model)
        states.append(model.state_dict())
    torch.testing.assert_close(*states)
    amp.load_state_dict(amp.state_dict())


@pytest.mark.parametrize("own", [False, True], ids=["neutral", "torch"])
@pytest.mark.parametrize("masters", [True, False], ids=["half model", "no masters"])
def test_weights_stored_in_half_go_on_through_a_change(masters, own):
    """The head's loss is apart from the rest, so a run in which nothing changes says what the rest must be."""
    results = []
    for changes in (False, True):
        model = nn.ModuleList([net(), nn.Linear(3, 1)]).to(torch.bfloat16 if masters else torch.float32)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3) if own else optim.AdamW(1e-3)
        amp = MixedPrecision(model, optimizer, Policy("bfloat16", level="O2", master_weights=masters))
        old = model[1]
        for step in range(6):
            if changes and step == 3:
                model[1] = nn.Linear(3, 2).to(model[0][0].weight.dtype)
                start = model[1].bias.detach().float().clone()
            amp.step(lambda model=model: loss_of(model[0]) + loss_of(model[1]))
        results.append({name: w for name, w in amp.master_weights().items() if name.startswith("0.")})
        amp.export()
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(model[1].bias.float(), start)
    assert {p.dtype for p in (*model.parameters(), *old.parameters())} == {model[0][0].weight.dtype}
    assert not own or {*optimizer.param_groups[0]["params"]} == {*model.parameters()}


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
        lambda o: lr_scheduler.CyclicLR(o, 0.001, 0.1, 3),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 9)], [4]
        ),
    ],
)
def test_a_scheduler_goes_on_after_a_group_is_added(schedule):
    rates = []
    for changes in (False, True):
        model = net()
        optimizer = torch.optim.AdamW(model[1:].parameters(), 0.1)
        amp = MixedPrecision(model, optimizer, Policy("bfloat16"), scheduler=schedule(optimizer))
        for step in range(7):
            if changes and step == 2:
                thaw(model, optimizer)
            amp.step(loss_of, model)
        rates.append([group["lr"] for group in optimizer.param_groups])
    (unchanged,), (first, added) = rates
    assert first == unchanged
    assert added == pytest.approx(first / 10)


def test_swa_anneals_a_group_that_is_added():
    model = net()
    optimizer = torch.optim.SGD(model[1:].parameters(), 0.1)
    scheduler = torch.optim.swa_utils.SWALR(optimizer, 0.05, anneal_epochs=2)
    amp = MixedPrecision(model, optimizer, Policy("bfloat16"), scheduler=scheduler)
    thaw(model, optimizer)
    for _ in range(3):
        amp.step(loss_of, model)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.05, 0.005])


def test_a_renamed_layer_keeps_its_groups_and_its_place_in_the_lists():
    model, types = net().requires_grad_(), []
    first, _, second, last = model
    optimizer = optim.SGD(0.1, params=["*.weight"], groups=[optim.Group("0.*", lr_scale=0)])
    amp = MixedPrecision(model, optimizer, Policy("bfloat16", deny_layers=["2"]))
    for layer in (first, second):
        layer.register_forward_hook(lambda layer, x, y: types.append(y.dtype))
    before = first.weight.clone(), last.weight.clone()
    model.insert(0, nn.Identity()).insert(0, nn.Identity())
    prune.identity(last, "weight")
    amp.step(loss_of, model)
    assert types == [torch.bfloat16, torch.float32]
    assert [torch.equal(*pair) for pair in zip(before, (first.weight, last.weight_orig), strict=True)] == [
        1,
        0,
    ]


def test_a_checkpoint_from_after_a_renaming_warns_a_run_that_began_with_the_new_names():
    def started(model):
        return MixedPrecision(model, optim.SGD(), Policy("bfloat16", deny_layers=["3"]))

    amp = started(model := net())
    model.insert(0, nn.Identity())
    state = amp.state_dict()
    with warnings.catch_warnings(action="error"):
        amp.load_state_dict(state)
    with pytest.warns(AmpWarning, match="other names at set-up"):
        started(net().insert(0, nn.Identity())).load_state_dict(state)


def test_a_group_that_loses_its_weights_gets_a_warning():
    model = net()
    amp = MixedPrecision(model, optim.SGD(groups=[optim.Group("2.weight", lr_scale=0)]), Policy("bfloat16"))
    parametrizations.weight_norm(model[2])
    with pytest.warns(AmpWarning, match="Group for.*2.weight"):
        amp.step(loss_of, model)


@pytest.mark.parametrize("late", [False, True])
def test_a_parametrized_norm_layer_is_still_spared(late):
    model, optimizer = nn.LayerNorm(3), optim.AdamW(0.1, weight_decay=1, spare_norms_and_biases=True)
    amp = MixedPrecision(model, optimizer, Policy("bfloat16")) if late else None
    parametrize.register_parametrization(model, "weight", nn.Identity())
    (amp or MixedPrecision(model, optimizer, Policy("bfloat16"))).step(lambda: loss_of(model) * 0)
    assert model.weight.tolist() == [1, 1, 1]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_a_fused_optimizer_stays_inside_a_weight_that_is_a_slice(kind):
    model, whole = nn.Linear(8, 8, bias=False), torch.zeros(8, 16)
    amp = MixedPrecision(model, kind(model.parameters(), 0.5, fused=True), Policy("bfloat16"))
    model.weight.data = whole[:, :8]
    amp.step(lambda: model(torch.ones(8)).sum())
    torch.testing.assert_close(whole, torch.tensor([-0.5] * 8 + [0] * 8).expand(8, 16))
    model.weight.data = torch.zeros(1, 1).expand(8, 8)
    with pytest.raises(RuntimeError, match="single memory location"):
        amp.step(lambda: model(torch.ones(8)).sum())


def test_a_weight_is_resized_while_an_older_graph_is_alive():
    model = nn.Linear(3, 2, bias=False)
    amp, alive = MixedPrecision(model, optim.SGD(), Policy("bfloat16")), loss_of(model)
    model.weight.data = torch.ones(5, 3)
    assert amp.step(loss_of, model).applied
    assert alive.grad_fn is not None


def test_a_change_may_first_be_seen_under_inference_mode():
    model = net()
    amp = MixedPrecision(model, optim.AdamW(), Policy("bfloat16", accumulate=2, ema_decay=0.9))
    model.requires_grad_()
    with torch.inference_mode(), amp.autocast():
        assert loss_of(model).is_inference()
    assert [bool(amp.step(loss_of, model).applied) for _ in range(2)] == [False, True]


def test_a_change_while_the_model_holds_the_average_gets_a_warning():
    model = parametrizations.weight_norm(nn.Linear(3, 2))
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16", ema_decay=0.9))
    amp.step(loss_of, model)
    with pytest.warns(AmpWarning, match="changed inside amp.averaged"), amp.averaged():
        parametrize.remove_parametrizations(model, "weight")


def test_lazy_statistics_are_refused_by_name():
    with pytest.raises(SettingError, match="not built: '4.running_mean'"):
        MixedPrecision(net().append(nn.LazyBatchNorm1d(affine=False)), optim.SGD(), Policy("bfloat16"))


def test_a_new_weight_that_no_optimizer_holds_gets_a_warning():
    model = net()
    amp = MixedPrecision(model, torch.optim.SGD(model[1:].parameters()), Policy("bfloat16"))
    model.requires_grad_()
    with pytest.warns(AmpWarning, match="No optimizer holds.*0.weight"):
        assert amp.step(loss_of, model).applied


def test_a_forward_pass_may_unfreeze_or_add_a_layer():
    model = net()
    plain, amp = copy.deepcopy(model), MixedPrecision(model, optim.SGD(0.1), Policy("float32"))

    def loss_fn(model):
        torch.manual_seed(1)
        return loss_of(model.requires_grad_().append(nn.Linear(2, 2)))

    amp.step(loss_fn, model)
    loss_fn(plain).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_weight_that_is_resized_after_its_backward_pass_loses_that_gradient():
    model = net()
    amp = MixedPrecision(model, optim.AdamW(0.1), Policy("bfloat16"))
    with amp.autocast():
        loss = loss_of(model)
    amp.backward(loss)
    model[3].weight.data = torch.ones(100_000, 4)
    assert amp.update().applied
    assert model[3].weight.eq(1).all()


def test_a_change_that_cannot_be_followed_is_refused_and_can_be_taken_back():
    model, twin = net(), net()
    amp, unbroken = (MixedPrecision(m, optim.AdamW(0.1), Policy("bfloat16")) for m in (model, twin))
    for _ in range(2):
        amp.step(loss_of, model.float())
        unbroken.step(loss_of, twin)
        with pytest.raises(SettingError, match="'0.weight' is float64"):
            amp.step(loss_of, model.double())
    torch.testing.assert_close(model.float().state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_parameter_from_outside_the_model_is_refused_when_it_is_added_to_the_optimizer():
    model = net()
    optimizer = torch.optim.SGD(model.parameters())
    amp = MixedPrecision(model, optimizer, Policy("bfloat16"))
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(7))]})
    with pytest.raises(AmpError, match=r"shape \(7,\) that is not in the model"):
        amp.step(loss_of, model)


def test_a_channels_last_model_resumes_with_a_fused_optimizer():
    def started():
        torch.manual_seed(0)
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        amp = MixedPrecision(
            model, torch.optim.AdamW(model.parameters(), 0.1, fused=True), Policy("bfloat16")
        )
        return amp, lambda: amp.step(lambda: model(torch.arange(48.0).view(1, 3, 4, 4).cos()).square().mean())

    (unbroken, step), (resumed, again) = started(), started()
    step()
    resumed.load_state_dict(unbroken.state_dict())
    assert [float(step().loss) for _ in range(3)] == [float(again().loss) for _ in range(3)]


def test_a_recording_follows_an_unfreezing_and_refuses_other_weights(tmp_path):
    for name in "ab":
        model = net()
        amp = MixedPrecision(model, optim.AdamW(0.1), Policy("bfloat16", arithmetic="exact"))
        with ampbridge.record(amp, tmp_path / name):
            for step in range(4):
                if step == 2:
                    model.requires_grad_()
                amp.step(loss_of, model)
    assert compare_files(tmp_path / "a", tmp_path / "b").matches
    with pytest.raises(AmpError, match="another recording"), ampbridge.record(amp, tmp_path / "c"):
        amp.step(loss_of, model.append(nn.Linear(2, 2)))
