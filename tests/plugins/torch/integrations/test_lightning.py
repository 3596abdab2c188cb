"""Lightning's real Trainer and Fabric, beside a loop written by hand."""

import dataclasses
import sys

import lightning
import numpy as np
import pytest
import torch
from torch import nn

from ampbridge import (
    AmpError,
    AmpWarning,
    DynamicScale,
    MixedPrecision,
    Policy,
    SettingError,
    TrainingAborted,
    optim,
)
from ampbridge_torch.lightning import AmpPrecision
from replica_scenarios import free_port, launch
from torch_masks import SEED, assert_masked_by, factors

POLICY = Policy("float16", level="O2", loss_scale=DynamicScale(2**12, growth_interval=2))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
SEEDED = torch.Generator().manual_seed(0)
DATA = [
    (torch.randn(4, 3, generator=SEEDED), torch.randn(4, 1, generator=SEEDED) * (1e4 if i == 4 else 1))
    for i in range(11)
]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        self.losses = []

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        loss = nn.functional.mse_loss(self(batch[0]).float(), batch[1])
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("is_half", float(self(batch[0]).dtype == torch.float16))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(batches=DATA):
    return torch.utils.data.DataLoader(batches, batch_size=None)


def outcome(report):
    return bool(report.skipped), float(report.scale)


def by_hand(policy, epochs=2):
    net, windows = Net(), []
    (optimizer,), (config,) = net.configure_optimizers()
    amp = MixedPrecision(net, optimizer, policy, scheduler=config["scheduler"])
    for _ in range(epochs):
        reports = [
            *(amp.step(net.training_step, [t.to(next(net.parameters()).device) for t in b]) for b in DATA),
            amp.flush(),
        ]
        windows += [outcome(report) for report in reports if report.applied or report.skipped]
    amp.export()
    return net, windows


class Windows(lightning.Callback):
    def __init__(self):
        self.seen = {}

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step:
            self.seen.setdefault(trainer.global_step, outcome(trainer.precision_plugin.report))


def trainer(policy, folder, **settings):
    settings = {"max_epochs": 2, "callbacks": [Windows()], "default_root_dir": folder, **QUIET, **settings}
    return lightning.Trainer(plugins=AmpPrecision(policy), **settings)


def assert_same_weights(a, b):
    torch.testing.assert_close(a.cpu().state_dict(), b.cpu().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"accumulate": 3, "clip_norm": 0.5, "clip_rule": "torch"}, {}),
        ({}, {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5}),
        (
            {"accumulate": 3, "clip_norm": 0.5, "clip_rule": "torch"},
            {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5},
        ),
    ],
    ids=["plain", "the policy's", "the trainer's", "both, and applied once"],
)
def test_the_trainer_equals_a_loop_by_hand(ours, theirs, tmp_path):
    meant = {"accumulate": 3, "clip_norm": 0.5, "clip_rule": "torch"} if ours or theirs else {}
    expected, windows = by_hand(dataclasses.replace(POLICY, **meant))
    net, fitter = Net(), trainer(dataclasses.replace(POLICY, **ours), tmp_path, **theirs)
    fitter.fit(net, loader(), loader(DATA[:2]))
    assert net.losses == expected.losses
    assert list(fitter.callbacks[0].seen.values()) == windows
    assert {skipped for skipped, _ in windows} == {True, False}
    assert_same_weights(net, expected)
    assert fitter.validate(net, loader(DATA[:2]), verbose=False) == [{"is_half": 1}]
    assert_same_weights(net, expected)


def test_lightnings_checkpoints_carry_the_run(tmp_path):
    first, net = trainer(POLICY, tmp_path, max_epochs=1), Net()
    first.fit(net, loader())
    first.save_checkpoint(tmp_path / "after.ckpt")
    for path in (first.checkpoint_callback.best_model_path, tmp_path / "after.ckpt"):
        assert_same_weights(Net.load_from_checkpoint(path, weights_only=True), net)
        resumed = Net()
        trainer(POLICY, tmp_path / "resumed").fit(resumed, loader(), ckpt_path=path, weights_only=True)
        assert_same_weights(resumed, by_hand(POLICY)[0])


def test_seeded_masks_follow_the_micro_batches_through_validation_and_a_checkpoint(tmp_path):
    masks = []

    class Dropping(Net):
        def forward(self, x):
            masks.append(nn.functional.dropout(x.new_ones(64), 0.5, self.training))
            return super().forward(x)

    policy, path = dataclasses.replace(POLICY, seed=SEED, accumulate=2), None
    for epochs in (1, 2):
        fitter = trainer(policy, tmp_path / str(epochs), max_epochs=epochs, callbacks=[])
        fitter.fit(Dropping(), loader(DATA[:3]), loader(DATA[:1]), ckpt_path=path, weights_only=True)
        path = fitter.checkpoint_callback.best_model_path
    expected = [factors((64,), 0.5, step=step) for step in range(1, 7)]
    assert_masked_by(torch.stack([mask for mask in masks if not mask.all()]), torch.stack(expected))


def test_a_half_modules_checkpoint_holds_the_float32_masters(tmp_path):
    fitter = trainer(POLICY, tmp_path, max_epochs=1)
    fitter.fit(Net().half(), loader(DATA[:3]))
    saved = Net.load_from_checkpoint(fitter.checkpoint_callback.best_model_path, weights_only=True)
    assert not torch.equal(saved.layers[0].weight, saved.layers[0].weight.half().float())


def test_clipping_by_value_hides_no_overflow(tmp_path):
    class Plain(Net):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    net, fitter = (
        Plain(),
        trainer(POLICY, tmp_path, max_epochs=1, gradient_clip_val=2**-12, gradient_clip_algorithm="value"),
    )
    fitter.fit(net, loader([DATA[0], DATA[4]]))
    assert [skipped for skipped, _ in fitter.callbacks[0].seen.values()] == [False, True]
    assert (net.layers[1].bias.abs() == 2**-12).all()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({"accumulate": 2}, {"accumulate_grad_batches": 3}), ({"clip_norm": 1}, {"gradient_clip_val": 2})],
)
def test_settings_that_disagree_are_refused(ours, theirs, tmp_path):
    with pytest.raises(SettingError, match=next(iter(theirs))):
        trainer(dataclasses.replace(POLICY, **ours), tmp_path, **theirs).fit(Net(), loader())


@pytest.mark.skipif(torch.cuda.is_available(), reason="it uses gloo; set CUDA_VISIBLE_DEVICES=''")
@pytest.mark.long
def test_the_trainers_ddp_equals_one_process_that_accumulates(tmp_path):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    status, output = launch(
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, __file__, cwd=tmp_path
    )
    assert status == 0, output
    expected = Net()
    trainer(dataclasses.replace(POLICY, accumulate=4), tmp_path).fit(expected, loader(DATA[:10]))
    found = Net.load_from_checkpoint(tmp_path / "two.ckpt", weights_only=True)
    for name in ("layers.0.weight", "layers.3.weight"):
        torch.testing.assert_close(found.get_parameter(name), expected.get_parameter(name))


def with_fabric(policy):
    precision, net = AmpPrecision(policy), Net()
    fabric = lightning.Fabric(devices=1, plugins=precision)
    (optimizer,), (config,) = net.configure_optimizers()
    model, optimizer = fabric.setup(net, optimizer)
    with pytest.raises(AmpError, match="attach"):
        model(DATA[0][0])
    precision.attach(model, optimizer, scheduler=config["scheduler"])

    def backward(x, y):
        loss = nn.functional.mse_loss(model(fabric.to_device(x)), fabric.to_device(y))
        fabric.backward(loss)
        return loss.item()

    return fabric, {"model": model, "optimizer": optimizer, "precision": precision}, backward


def test_fabric_equals_a_loop_by_hand_across_a_checkpoint(tmp_path):
    expected, windows = by_hand(POLICY)
    losses, seen = [], []
    for epoch in range(2):
        fabric, state, backward = with_fabric(POLICY)
        if epoch:
            fabric.load(tmp_path / "state.ckpt", state, weights_only=True)
        for batch in DATA:
            state["optimizer"].zero_grad()
            losses.append(backward(*batch))
            state["optimizer"].step()
            seen.append(outcome(state["precision"].report))
        fabric.save(tmp_path / "state.ckpt", state)
    assert (losses, seen) == (expected.losses, windows)
    np.testing.assert_array_equal(
        state["precision"].amp.master_weights()["layers.0.weight"], expected.layers[0].weight.detach().cpu()
    )


def test_fabric_never_accumulates_or_clips_twice():
    fabric, state, backward = with_fabric(dataclasses.replace(POLICY, accumulate=2))
    backward(*DATA[0])
    with pytest.raises(SettingError, match="accumulates too"):
        backward(*DATA[1])
    with pytest.raises(SettingError, match="clip_norm"):
        fabric.clip_gradients(state["model"], state["optimizer"], max_norm=1)


if __name__ == "__main__":  # One of the two processes of the test above.
    two = trainer(
        POLICY, ".", devices=2, strategy="ddp", accumulate_grad_batches=2, use_distributed_sampler=False
    )
    two.fit(Net(), loader(DATA[two.global_rank : 10 : 2]))
    two.save_checkpoint("two.ckpt")


class Thawing(lightning.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers[0], optimizer)


class Tuned(Net):
    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 0.05)


def test_gradual_unfreezing_trains_as_under_lightnings_own_precision():
    ours, theirs = Tuned(), Tuned()
    for net, plugins in ((ours, AmpPrecision(Policy("float32"))), (theirs, None)):
        trainer = lightning.Trainer(
            plugins=plugins, callbacks=Thawing(), max_epochs=2, enable_checkpointing=False, **QUIET
        )
        trainer.fit(net, loader(DATA[:4]))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not torch.equal(ours.layers[0].weight.cpu(), Net().layers[0].weight.cpu())


@pytest.mark.parametrize("batches", [3, 8])
def test_a_stuck_run_aborts_the_trainer_even_at_its_last_step(batches):
    precision = AmpPrecision(Policy("float16", stuck_after=3, on_stuck="raise"))
    trainer = lightning.Trainer(plugins=precision, max_epochs=1, enable_checkpointing=False, **QUIET)
    with pytest.raises(TrainingAborted, match="stuck"):
        trainer.fit(Net(), loader([(x * np.nan, y) for x, y in DATA[:batches]]))


def trainer_with(policy, **settings):
    plugins = [] if policy is None else [AmpPrecision(policy)]
    return lightning.Trainer(plugins=plugins, enable_checkpointing=False, **QUIET, **settings)


def test_a_write_after_fit_reaches_a_run_that_resumes(tmp_path):
    net, trainer = Net(), trainer_with(POLICY, max_epochs=1)
    trainer.fit(net, loader())
    nn.init.constant_(net.layers[3].bias, 7)
    trainer.save_checkpoint(tmp_path / "run.ckpt")
    trainer_with(POLICY, max_epochs=1).fit(net := Net(), loader(), ckpt_path=tmp_path / "run.ckpt")
    assert net.layers[3].bias.item() == 7


def test_an_alarm_on_the_last_step_is_raised():
    trainer = trainer_with(Policy("bfloat16", stuck_after=2, on_stuck="raise"), max_steps=2)
    with pytest.raises(TrainingAborted, match="stuck"):
        trainer.fit(Net(), loader([(x * torch.nan, y) for x, y in DATA]))


def test_weight_averaging_takes_over_from_a_scheduler_that_the_run_steps():
    rates = []

    class Watching(Net):
        def on_train_batch_start(self, *_):
            rates.append(self.trainer.optimizers[0].param_groups[0]["lr"])

    for policy in (None, Policy("float32")):
        swa = lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, 2, 1, device="cpu")
        trainer_with(policy, max_epochs=3, callbacks=[swa]).fit(Watching(), loader(DATA[:3]))
    plain, ours = np.split(np.array(rates), 2)
    assert ours == pytest.approx(plain)


def test_a_hook_that_would_log_scaled_gradients_gets_a_warning():
    class Logging(Net):
        def on_before_optimizer_step(self, optimizer):
            pass

    with pytest.warns(AmpWarning, match="on_before_optimizer_step will see"):
        trainer_with(POLICY, max_steps=1).fit(Logging(), loader())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("hook", "accumulate", "batches"),
    [("on_after_backward", 1, 3), ("on_train_batch_end", 2, 3), ("on_before_optimizer_step", 2, 4)],
)
@pytest.mark.filterwarnings("ignore:on_before_optimizer_step")
def test_an_error_between_backward_and_update_is_the_users_own(hook, accumulate, batches, fused):
    """Lightning has moved the module and its optimizer to the CPU by the time that the plugin hears of it."""

    class Fusing(Net):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.05, fused=fused)

    def fail(self, *_):
        if len(self.losses) == batches:
            raise ZeroDivisionError("the user's own")

    policy = dataclasses.replace(POLICY, accumulate=accumulate)
    net, fitter = type("Failing", (Fusing,), {hook: fail})(), trainer_with(policy, max_epochs=1)
    with pytest.raises(ZeroDivisionError, match="the user's own") as caught:
        fitter.fit(net, loader())
    assert not hasattr(caught.value, "__notes__")
    state = [value for state in fitter.optimizers[0].state.values() for value in state.values() if value.ndim]
    assert {tensor.device.type for tensor in (*net.parameters(), *net.buffers(), *state)} == {"cpu"}

    expected = Fusing().to(device := fitter.strategy.root_device)
    amp = MixedPrecision(expected, expected.configure_optimizers(), policy)
    for batch in DATA[:batches]:
        amp.step(expected.training_step, [tensor.to(device) for tensor in batch])
    amp.export()
    assert_same_weights(net, expected)


def test_a_stop_in_mid_window_ends_the_run_and_leaves_the_trainers_callbacks():
    class Stopping(Net):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = len(self.losses) == 3

    policy = dataclasses.replace(POLICY, accumulate=2)
    net, fitter, expected = Stopping(), trainer_with(policy, max_epochs=1), Net()
    fitter.fit(net, loader())
    assert (len(net.losses), fitter.callbacks) == (3, [])
    trainer_with(policy, max_epochs=1).fit(expected, loader(DATA[:2]))
    torch.testing.assert_close(
        dict(net.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=0
    )


def test_a_failure_in_ending_the_run_does_not_hide_the_users_error(monkeypatch):
    class Failing(Net):
        def on_after_backward(self):
            monkeypatch.setattr(self.trainer.optimizers[0], "step", lambda *_: {}["a second fault"])
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError) as caught:
        trainer_with(Policy("bfloat16"), max_epochs=1).fit(Failing(), loader())
    assert "a second fault" in caught.value.__notes__[0]


def test_what_needs_a_neutral_optimizer_is_refused():
    with pytest.raises(SettingError, match="rounding='stochastic'.*loop of your own"):
        AmpPrecision(Policy("bfloat16", level="O2", master_weights=False, rounding="stochastic"))
    with pytest.raises(SettingError, match="only torch's optimizers"):
        AmpPrecision(POLICY).attach(Net(), optim.AdamW(moments="bfloat16"))
