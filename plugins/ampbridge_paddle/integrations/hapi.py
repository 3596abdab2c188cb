"""`paddle.Model`, with each training batch taken by `MixedPrecision.step`."""

import contextlib
import inspect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.callbacks import Callback, LRScheduler, ModelCheckpoint, ProgBarLogger

from ampbridge import AmpError, MixedPrecision, Policy, Report, SettingError, optim
from ampbridge.backend import Tensor
from ampbridge_paddle.helpers import listed
from ampbridge_paddle.private import hapi
from ampbridge_paddle.scopes import overriding

_SUFFIX = ".safetensors"
_LOGGED = ("scale", "skipped")


class Model(paddle.Model):
    """A `paddle.Model` that trains in mixed precision, in dygraph. Its `prepare` takes a policy.

    It gives the same losses, loss scales and skipped updates as a loop that calls `MixedPrecision.step`.

    Args:
        network: The layer to train.
        inputs: As in `paddle.Model`, optional specifications of the network's inputs.
        labels: As in `paddle.Model`, optional specifications of the labels.

    Example:
        >>> import ampbridge, ampbridge_paddle, paddle
        >>> x = paddle.linspace(-1, 1, 32).reshape([32, 1])
        >>> data = paddle.io.TensorDataset([x, 2 * x])
        >>> model = ampbridge_paddle.Model(paddle.nn.Linear(1, 1))
        >>> policy = ampbridge.Policy("bfloat16", level="O2")
        >>> model.prepare(ampbridge.optim.SGD(lr=0.3), paddle.nn.MSELoss(), policy=policy)
        >>> model.fit(data, batch_size=8, epochs=8, verbose=0)
        >>> round(model.amp.master_weights()["weight"].item(), 1)
        2.0
    """

    report: Report | None = None
    """The report of the last training batch, or None before the first."""
    _run: MixedPrecision | None = None
    _flushes = False
    """Whether `update=True` ends an unfinished accumulation window, as it does at the end of an epoch."""

    @property
    def amp(self) -> MixedPrecision:
        """The `MixedPrecision` that `prepare` made. Reading it earlier raises an AmpError."""
        if self._run is None:
            raise AmpError("This model has no run. Call prepare(optimizer, loss, policy=...) first.")
        return self._run

    def prepare(
        self,
        optimizer: Any = None,
        loss: Any = None,
        metrics: Any = None,
        amp_configs: Any = None,
        *,
        policy: Policy | None = None,
        scheduler: Any = None,
        edit_gradients: Any = None,
    ) -> None:
        """Set the model up for training, evaluation and prediction under a policy.

        Args:
            optimizer: One of Paddle's optimizers, or one from `ampbridge.optim`. Only training needs it.
            loss: A layer or function that takes the network's outputs followed by the labels.
            metrics: A `paddle.metric.Metric`, or a list of them.
            amp_configs: Leave it out, or pass "O0". Paddle's own AMP would cast and scale a second time.
            policy: The precision, loss scaling, clipping and gradient accumulation. It is required.
            scheduler: A learning rate schedule, which advances once for each applied update.
            edit_gradients: A function that `MixedPrecision` calls on the unscaled gradients.

        Raises:
            SettingError: If Paddle is in static graph mode, or an argument cannot be used with the policy.
        """
        if not paddle.in_dynamic_mode():
            raise SettingError("This Model trains in dygraph. In a program, call MixedPrecision.step.")
        if not isinstance(policy, Policy):
            raise SettingError("prepare needs a policy, such as policy=Policy('float16').")
        if amp_configs and amp_configs not in ("O0", {"level": "O0"}):
            raise SettingError(
                "amp_configs would cast and scale a second time. Leave it out, and set level, loss_scale, "
                "allow_ops and deny_ops in the policy."
            )
        if loss is not None and not callable(loss):
            raise SettingError(f"loss must be a layer or a function; got a {type(loss).__name__}.")
        if not all(isinstance(metric, paddle.metric.Metric) for metric in listed(metrics)):
            raise SettingError("metrics must be a paddle.metric.Metric or a list of them.")
        if isinstance(optimizer, list | tuple):
            raise SettingError("paddle.Model takes one optimizer. For several, call MixedPrecision.step.")
        rule = optim.SGD() if optimizer is None else optimizer  # Evaluation needs a run too.
        run = MixedPrecision(self.network, rule, policy, scheduler=scheduler, edit_gradients=edit_gradients)
        is_neutral = isinstance(optimizer, optim.Optimizer)
        super().prepare(hapi.NeutralOptimizerAdapter(optimizer) if is_neutral else optimizer, loss, metrics)
        self._run, self._criterion, self._user_metrics = run, loss, listed(metrics)
        self._trains = optimizer is not None and loss is not None
        self._run_schedules = isinstance(scheduler, paddle.optimizer.lr.LRScheduler)

    def train_batch(self, inputs: Any, labels: Any = None, update: bool = True) -> Any:
        """Train on one micro-batch. The policy's `accumulate` decides when the weights change.

        Args:
            inputs: The network's inputs: an array or tensor, or a list of them.
            labels: The labels for the loss and the metrics, in the same form.
            update: Paddle's flag for gradient accumulation. False is refused unless the policy accumulates.

        Returns:
            The list of losses. If there are metrics, a pair of that list and the metrics' results.
        """
        amp = self.amp
        if not self._trains:
            raise AmpError("Training needs an optimizer and a loss. Pass both to prepare.")
        if not update and amp.policy.accumulate == 1:
            raise SettingError("update=False asks for accumulation. Set Policy(accumulate=...) for that.")
        self.network.train()
        self.mode = "train"
        inputs, labels = ([paddle.to_tensor(value) for value in listed(part)] for part in (inputs, labels))
        hapi.record_input_shapes(self, inputs)
        self.report = amp.step(self._forward, inputs, labels)
        outputs, losses = self.report.extras
        ended = bool(self.report.applied) or bool(self.report.skipped)  # Reading raises the run's aborts.
        if update and self._flushes and not ended:
            self.report = amp.flush()
        values = [loss.numpy().astype(np.float32) for loss in losses]
        found = [
            metric.update(*[x.numpy() for x in listed(metric.compute(*outputs, *labels))])
            for metric in self._user_metrics
        ]
        return (values, found) if found else values

    def _forward(self, inputs: Sequence[Tensor], labels: Sequence[Tensor]) -> tuple[Tensor, Any]:
        outputs = listed(self.network(*inputs))
        losses = listed(self._criterion(*outputs, *labels))
        return losses[0] if len(losses) == 1 else paddle.add_n(losses), (outputs, losses)

    def _is_running(self) -> bool:
        """Return False before `prepare` and after `amp.export()`, when this is a plain `paddle.Model`."""
        return self._run is not None and self._run.is_running

    def eval_batch(self, inputs: Any, labels: Any = None) -> Any:
        """Evaluate one batch, under autocast until `amp.export()` is called.

        Args:
            inputs: The network's inputs: an array or tensor, or a list of them.
            labels: The labels for the loss and the metrics, in the same form.

        Returns:
            The losses and the metrics' results, as `paddle.Model.eval_batch` gives them.
        """
        with self.amp.autocast() if self._is_running() else contextlib.nullcontext():
            return super().eval_batch(inputs, labels)

    def predict_batch(self, inputs: Any) -> Any:
        """Run the network on one batch, under autocast until `amp.export()` is called.

        Args:
            inputs: The network's inputs: an array or tensor, or a list of them.

        Returns:
            The network's outputs, as a list of arrays.
        """
        with self.amp.autocast() if self._is_running() else contextlib.nullcontext():
            return super().predict_batch(inputs)

    def fit(self, *args: Any, **kwargs: Any) -> None:
        """Train as `paddle.Model.fit` does. The logs gain the loss `scale`, and a count of `skipped` updates.

        Args:
            *args: The arguments of `paddle.Model.fit`.
            **kwargs: Its keywords. `accumulate_grad_batches` must be 1, or equal the policy's `accumulate`.
                If it is equal, the micro-batches left at the end of each epoch are applied.

        Raises:
            SettingError: If accumulation contradicts the policy, or the schedule would advance twice.
        """
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        call.apply_defaults()
        given, window = call.arguments, self.amp.policy.accumulate
        asked = given["accumulate_grad_batches"]
        if asked not in (1, window):
            raise SettingError(
                f"accumulate_grad_batches is {asked!r}, and the policy's accumulate is {window}. The policy "
                "does the accumulating: set it there, and leave this one out or equal."
            )
        callbacks = listed(given["callbacks"])
        if not any(isinstance(callback, LRScheduler) for callback in callbacks):
            callbacks.append(LRScheduler())
        if not any(isinstance(callback, ModelCheckpoint) for callback in callbacks):
            callbacks.append(ModelCheckpoint(given["save_freq"], given["save_dir"]))
        if given["verbose"] and not any(isinstance(callback, ProgBarLogger) for callback in callbacks):
            callbacks.insert(0, ProgBarLogger(given["log_freq"], given["verbose"]))
        reporter = _ReportCallback(self, callbacks, self._run_schedules)
        given["callbacks"] = [reporter, *callbacks]
        with contextlib.ExitStack() as stack:
            stack.callback(reporter.restore)
            for callback in callbacks:
                if isinstance(callback, ModelCheckpoint):
                    stack.enter_context(hapi.saving_on_every_replica(callback))
            stack.enter_context(overriding(self, _flushes=asked > 1))
            super().fit(**given)

    def save(self, path: Any, training: bool = True) -> None:
        """Write Paddle's usual files, and an ampbridge checkpoint beside them. Every replica must call it.

        Args:
            path: The files' common prefix. The checkpoint is `path` followed by ".safetensors".
            training: If false, write only Paddle's model for inference.
        """
        path = os.fspath(path)
        if training and self._is_running():
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            self.amp.save(path + _SUFFIX)
        super().save(path, training)

    def load(self, path: Any, skip_mismatch: bool = False, reset_optimizer: bool = False) -> None:
        """Resume from the checkpoint that `save` wrote. Paddle's own files are pickles, and are never opened.

        Args:
            path: The prefix that was given to `save`, with or without a file's suffix.
            skip_mismatch: Must be false, because the whole training state is loaded.
            reset_optimizer: Must be false, for the same reason.

        Raises:
            SettingError: If it is called before `prepare` or after `amp.export()`, or with either flag.
            CheckpointError: If the checkpoint does not fit this model and optimizer.
        """
        stem, suffix = os.path.splitext(path := os.fspath(path))
        stem = stem if suffix in (".pdparams", ".pdopt", ".pdmodel", _SUFFIX) else path
        if not self._is_running() or skip_mismatch or reset_optimizer:
            raise SettingError(
                "load resumes a whole run, so call it after prepare, with no skip_mismatch or reset_optimizer. "
                "To start from Paddle's own files, load them into the network yourself, before prepare."
            )
        self.amp.load(stem + _SUFFIX)


class _ReportCallback(Callback):
    """Adds to the logs, and lets an LRScheduler callback step only after an applied update. It runs first."""

    def __init__(self, trainer: Model, others: Sequence[Any], run_schedules: bool) -> None:
        super().__init__()
        steppers = [c for c in others if isinstance(c, LRScheduler) and (c.by_step or c.by_epoch)]
        if len(steppers) > 1 or (run_schedules and any(c.by_epoch for c in steppers)):
            raise SettingError(
                "The schedule would advance twice. Use one LRScheduler callback, or scheduler= in prepare."
            )
        self._trainer, self._run_schedules = trainer, run_schedules
        self._by_step = [callback for callback in steppers if callback.by_step]
        self._logs: dict[str, Any] = {}
        self._skipped = 0

    def restore(self) -> None:
        """Undo this callback's changes to the other callbacks and to the logs."""
        for callback in self._by_step:
            callback.by_step = True
        for name in _LOGGED:  # Paddle has one dict of logs for all its models.
            self._logs.pop(name, None)

    def set_params(self, params: Any) -> None:
        super().set_params(params)
        params["metrics"] = [*params["metrics"], *_LOGGED]

    def on_train_batch_end(self, step: int, logs: Any = None) -> None:
        report = self._trainer.report
        if report is None:
            return
        self._skipped += bool(report.skipped)
        self._logs = logs
        logs.update(scale=float(report.scale), skipped=self._skipped)
        for callback in self._by_step:
            callback.by_step = bool(report.applied) and not self._run_schedules
