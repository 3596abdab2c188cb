"""A precision plugin for Lightning's Trainer and Fabric. Needs the extra `ampbridge[lightning]`.

It only translates Lightning's calls into `autocast`, `backward` and `update`. docs/torch.md has the rules.
"""

import contextlib
import copy
import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ampbridge import AmpError, AmpWarning, MixedPrecision, PluginError, Policy, Report, SettingError, optim
from ampbridge_torch.autocast.arguments import map_floating
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.integrations.optimizers import refuse_neutral, refuse_rounding

try:
    from lightning.pytorch import Callback, LightningModule
    from lightning.pytorch.plugins.precision import Precision
except ImportError as error:
    raise PluginError(
        f"Lightning cannot be imported ({error}). Install it with: pip install lightning"
    ) from error

_ON_UPDATE = "applied update"
"""A scheduler's interval that Lightning never reaches, because the run steps that scheduler."""
_SCALED_IN_HOOK = (
    "on_before_optimizer_step will see .grad multiplied by the loss scale. Read the unscaled gradients from "
    "trainer.precision_plugin.amp.gradients(), or their norm from trainer.precision_plugin.report.grad_norm."
)


@contextlib.contextmanager
def _not_hiding(error: BaseException | None) -> Iterator[None]:
    """While the Trainer is stopping for `error`, a further failure becomes a note on it."""
    try:
        yield
    except Exception as failure:
        if error is None:
            raise
        error.add_note(f"Ending ampbridge's run then failed too: {failure!r}")


class _BeforeTeardown(Callback):
    """Calls `finish` as training stops. A plugin hears of that only after the module has moved to the CPU."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._finish = finish

    def on_train_end(self, trainer: Any, module: Any) -> None:
        with contextlib.suppress(AmpError):  # After an interrupt or an error, the run may refuse to go on.
            self._finish()

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        with _not_hiding(exception):
            self.on_train_end(trainer, module)


class AmpPrecision(Precision):
    """Trains under a policy with Lightning's Trainer or Fabric. Pass it to either in `plugins=`.

    Lightning calls every method but `attach`, which a user of Fabric calls once.

    Args:
        policy: The precision, the loss scaling and the other settings.

    Attributes:
        amp: The run. It is None until the Trainer starts or `attach` is called, and after the Trainer ends.
        report: The report of the latest micro-batch, or None before the first.

    Example:
        >>> import lightning, torch
        >>> from ampbridge import Policy
        >>> from ampbridge_torch.lightning import AmpPrecision
        >>> class Regression(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(4, 1)
        ...
        ...     def training_step(self, x):
        ...         return self.layer(x).square().mean()
        ...
        ...     def configure_optimizers(self):
        ...         return torch.optim.AdamW(self.parameters())
        >>> precision = AmpPrecision(Policy("float16", level="O2", loss_scale=128))
        >>> quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        >>> trainer = lightning.Trainer(plugins=precision, max_epochs=1, devices=1, **quiet)
        >>> trainer.fit(Regression(), torch.utils.data.DataLoader(torch.ones(16, 4), batch_size=8))
        >>> bool(precision.report.applied), float(precision.report.scale)
        (True, 128.0)
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        if not isinstance(policy, Policy):
            raise SettingError(f"policy must be a Policy, such as Policy('float16'); got {policy!r}.")
        refuse_rounding(policy, "Lightning")
        self.policy = policy
        self.precision = {"float16": "16-mixed", "bfloat16": "bf16-mixed", "float32": "32-true"}[policy.dtype]
        self.amp: MixedPrecision | None = None
        self.report: Report | None = None
        self._module: Any = None
        self._trains = self._automatic = False
        self._last_state: dict[str, Any] = {}
        self._stepped: list[Any] = []
        """The Trainer's entry for the scheduler that the run steps, if it has one."""

    def attach(self, model: Any, optimizer: Any, *, scheduler: Any = None) -> MixedPrecision:
        """Start the run under Fabric, which does not show its plugins the optimizer early enough.

        Args:
            model: The model that `fabric.setup` returned.
            optimizer: The optimizer that `fabric.setup` returned.
            scheduler: A learning-rate scheduler, which advances with each applied update.

        Returns:
            The run, which is also `amp`.
        """
        inner = getattr(optimizer, "optimizer", optimizer)
        refuse_neutral(inner, "Lightning")
        if hasattr(scheduler, "optimizer") and scheduler.optimizer is optimizer:
            scheduler.optimizer = inner
        self.amp = MixedPrecision(getattr(model, "module", model), inner, self.policy, scheduler=scheduler)
        self._trains = True
        return self.amp

    def connect(self, model: Any, optimizers: list[Any], lr_schedulers: list[Any]) -> tuple[Any, Any, Any]:
        """Start a run for the Trainer's `model`, and return it with `optimizers` and `lr_schedulers`."""
        module = self._module = model if isinstance(model, LightningModule) else model.module
        self._trains, self._automatic = module.trainer.state.fn == "fit", module.automatic_optimization
        if not self._trains:
            self.amp = MixedPrecision(model, optim.SGD(), self.policy)
            return model, optimizers, lr_schedulers
        if len(optimizers) != 1:
            raise SettingError(
                "AmpPrecision drives one optimizer. Use parameter groups, or a loop of your own."
            )
        stepped = [config for config in lr_schedulers if config.interval == "step" and self._automatic]
        if len(stepped) > 1 or any(config.frequency != 1 for config in stepped):
            raise SettingError(
                "AmpPrecision steps one scheduler, once for each update. Use a ChainedScheduler."
            )
        policy, editor = _reconciled(self.policy, module)
        scheduler = stepped[0].scheduler if stepped else None
        self.amp = MixedPrecision(model, optimizers[0], policy, scheduler=scheduler, edit_gradients=editor)
        if self._automatic:
            module.trainer.accumulate_grad_batches = policy.accumulate
        for config in stepped:
            config.interval = _ON_UPDATE
        self._stepped = stepped
        module.trainer.callbacks.append(_BeforeTeardown(self._finish))
        watches = type(module).on_before_optimizer_step is not LightningModule.on_before_optimizer_step
        if watches and policy.scales_loss:
            warnings.warn(_SCALED_IN_HOOK, AmpWarning, stacklevel=2)
        return model, optimizers, lr_schedulers

    def _run(self) -> MixedPrecision:
        if self.amp is None:
            raise AmpError("Call precision.attach(model, optimizer) after fabric.setup(model, optimizer).")
        return self.amp

    def _finish(self) -> None:
        """End a micro-batch. It is put off until now so that Lightning's hooks can see its gradients."""
        if self.amp is not None and self.amp.awaits_update:
            self._update(self.amp.update)

    def _update(self, update: Callable[[], Report]) -> None:
        """Take back the step of a scheduler that a callback has replaced, as StochasticWeightAveraging does."""
        groups = [
            (group, {key: copy.copy(group[key]) for key in ("lr", "momentum", "betas") if key in group})
            for config in self._stepped
            if not any(config is kept for kept in self._module.trainer.lr_scheduler_configs)
            for group in config.scheduler.optimizer.param_groups
        ]
        self.report = update()
        for group, settings in groups:
            group.update(settings)

    @contextlib.contextmanager
    def forward_context(self) -> Iterator[None]:
        """Return the autocast context of a training, validation or prediction step."""
        if self._automatic:
            self._finish()
        with self._run().autocast():
            yield

    def convert_output(self, data: Any) -> Any:
        """Return `data` with its half tensors converted to float32."""
        return map_floating(lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor, data)

    def pre_backward(self, tensor: Any, module: Any) -> Any:
        """Run the Trainer's hooks for `module` before the backward pass, and return the loss `tensor`."""
        return tensor if self._module is None else super().pre_backward(tensor, module)

    def post_backward(self, tensor: Any, module: Any) -> Any:
        """Run the Trainer's hooks for `module` after the backward pass of the loss `tensor`."""
        return None if self._module is None else super().post_backward(tensor, module)

    def backward(self, tensor: Any, model: Any, *optimizer: Any, retain_graph: bool = False) -> None:
        """Scale the loss `tensor` of `model`, and compute its gradients as `MixedPrecision.backward` does."""
        length = self._run().policy.accumulate
        if self._automatic:
            if model.trainer.accumulate_grad_batches != length:
                raise SettingError(
                    "accumulate_grad_batches changed during the run; AmpPrecision needs it fixed."
                )
            tensor = tensor * length  # Lightning has divided by it, and the window takes the mean itself.
        elif self._run().awaits_update and length > 1:
            raise SettingError(
                "Two backward passes came before one optimizer.step(), and the policy accumulates too. "
                "Call optimizer.step() after each, or set accumulate=1."
            )
        self._run().backward(tensor, retain_graph=retain_graph)

    def optimizer_step(
        self, optimizer: Any, model: Any = None, closure: Callable[[], Any] | None = None
    ) -> Any:
        """Run `closure` and the hooks of `model`, update with `optimizer`, and return the closure's result."""
        result = None if closure is None else closure()
        if model is not None:
            for callback in model.trainer.callbacks:
                callback.on_before_optimizer_step(model.trainer, model, optimizer)
            model.on_before_optimizer_step(optimizer)
        self._finish()
        if self._automatic and self._run().accumulated:  # An epoch's last window may be short.
            self._update(self._run().flush)
        if model is not None and model.trainer.is_last_batch:  # No later step may come to raise an alarm.
            self._run().check()
        return result

    def unscale_gradients(self, optimizer: Any) -> None:
        """Refuse, because the step itself unscales and clips the gradients of `optimizer`."""
        raise SettingError(
            "Clipping is part of ampbridge's step. Set Policy(clip_norm=...) in place of this call."
        )

    def clip_gradients(self, optimizer: Any, *settings: Any, **keywords: Any) -> None:
        """Refuse, as `unscale_gradients` does."""
        self.unscale_gradients(optimizer)

    def state_dict(self) -> dict[str, Any]:
        """Return the run's state as tensors and text, which `torch.load(weights_only=True)` accepts."""
        if self.amp is None or not self._trains:
            return _as_the_module_is(self._last_state, self._module)
        if self._automatic:
            self._finish()
        state = self.amp.state_dict()
        return {key: value if key == "header" else torch.from_numpy(value) for key, value in state.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resume from what `state_dict` returned. A Trainer that only evaluates ignores it."""
        if self._trains or self.amp is None:
            arrays = {k: value if k == "header" else value.cpu().numpy() for k, value in state_dict.items()}
            self._run().load_state_dict(arrays)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Put the masters in the place of half parameters, so that `load_from_checkpoint` gets them."""
        state, first_names = checkpoint.get(type(self).__qualname__, {}), dict[Any, str]()
        if self.amp is not None and self._trains:
            for name, parameter in self._module.named_parameters(remove_duplicate=False):
                key = f"weight/{first_names.setdefault(parameter, name)}"
                if key in state and name in checkpoint["state_dict"]:
                    checkpoint["state_dict"][name] = state[key]

    def teardown(self) -> None:
        """End the run, and keep the state for a `save_checkpoint` after `fit`."""
        if self.amp is None or self._module is None:
            return
        callbacks, error = self._module.trainer.callbacks, sys.exception()
        callbacks[:] = [callback for callback in callbacks if not isinstance(callback, _BeforeTeardown)]
        # After an interrupt or an error, the run may refuse to go on or to be saved.
        with _not_hiding(error), contextlib.suppress(AmpError):
            self._finish()
            if self._trains and not self.amp.accumulated:
                self._last_state = self.state_dict()
        amp, self.amp = self.amp, None
        with _not_hiding(error):
            amp.export()
        if error is None:  # The last step may have raised an alarm.
            amp.check()


def _as_the_module_is(state: Mapping[str, Any], module: Any) -> dict[str, Any]:
    """A finished run's state, with whatever was written into the module since."""
    state = dict(state)
    groups = {"weight": module.named_parameters(), "buffer": module.named_buffers()} if state else {}
    for group, tensors in groups.items():
        for name, tensor in tensors:
            saved, now = state.get(f"{group}/{name}"), tensor.detach().cpu()
            if saved is not None and saved.shape == now.shape:
                state[f"{group}/{name}"] = torch.where(saved.to(now.dtype) == now, saved, now.to(saved.dtype))
    return state


def _reconciled(policy: Policy, module: Any) -> tuple[Policy, Any]:
    """Take over the Trainer's accumulation and clipping. Set on both sides, they must be the same."""
    trainer, editor = module.trainer, None
    length, limit = trainer.accumulate_grad_batches, trainer.gradient_clip_val or None
    by_value = trainer.gradient_clip_algorithm == "value"
    if type(module).configure_gradient_clipping is not LightningModule.configure_gradient_clipping:
        raise SettingError(
            "configure_gradient_clipping would see scaled gradients. Use Policy(clip_norm=...)."
        )
    if length > 1 and policy.accumulate not in (1, length):
        raise SettingError(
            f"The Trainer has accumulate_grad_batches={length} and the policy accumulate={policy.accumulate}. Set one."
        )
    if limit and policy.clip_norm is not None and (by_value or policy.clip_norm != limit):
        raise SettingError(
            f"The Trainer has gradient_clip_val={limit} and the policy clip_norm={policy.clip_norm}. Set one."
        )
    if limit and by_value:

        def editor(gradients: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {name: gradient.clamp(-limit, limit) for name, gradient in gradients.items()}

    elif limit and policy.clip_norm is None:
        policy = dataclasses.replace(policy, clip_norm=limit, clip_rule="torch")
    return dataclasses.replace(policy, accumulate=max(length, policy.accumulate)), editor
