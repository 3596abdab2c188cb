"""Keras's `compile` and `fit`. The model keeps its class and its config, so it saves as an ordinary one."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ampbridge import MixedPrecision, Policy, SettingError
from ampbridge.optim import Optimizer
from ampbridge_tensorflow import devices
from ampbridge_tensorflow.autocast.rounding import map_floating
from ampbridge_tensorflow.integrations import backups
from ampbridge_tensorflow.private import keras_models, keras_slots, legacy_keras, swapped
from ampbridge_tensorflow.private.snapshots import Snapshot
from ampbridge_tensorflow.state import strategies
from ampbridge_tensorflow.state.cells import new_cell, unwrap
from ampbridge_tensorflow.structure import Structure, keras_policies, outline

_LOGS = ("loss_scale", "skipped_steps")
_ALARMS = "ampbridge_alarms"
"""The entry of the logs in which the step's alarms leave the graph. No callback sees it."""


def compile(
    model: keras.Model,
    policy: Policy,
    optimizer: Any = "rmsprop",
    *,
    scheduler: Any = None,
    edit_gradients: Any = None,
    **settings: Any,
) -> MixedPrecision:
    """Compile a Keras model so that `model.fit` trains it in mixed precision.

    Call this in place of `model.compile`. Each batch of `fit` is then one `amp.step`, and the logs gain
    `loss_scale` and `skipped_steps`. Compiling the model again, or calling `export`, ends the run.

    Args:
        model: A built `keras.Model` that does not override `train_step`.
        policy: The precision, loss scaling, gradient clipping and gradient accumulation to use.
        optimizer: A Keras optimizer, its name or its config, or an optimizer from `ampbridge.optim`.
        scheduler: A learning rate schedule from `ampbridge.optim`, as for `MixedPrecision`.
        edit_gradients: A function that changes the unscaled gradients, as for `MixedPrecision`.
        **settings: The other arguments of `model.compile`, such as `loss`, `metrics` and `jit_compile`.

    Returns:
        The `MixedPrecision` that `fit` steps, for calls such as `save`, `load`, `flush` and `export`.

    Raises:
        SettingError: If the model has no `fit`, has its own `train_step`, or is given a setting that would
            scale, clip or accumulate a second time.

    Example:
        >>> import keras, numpy as np, ampbridge, ampbridge_tensorflow
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        >>> policy = ampbridge.Policy("float16", loss_scale=128)
        >>> amp = ampbridge_tensorflow.compile(model, policy, "sgd", loss="mse")
        >>> logs = model.fit(np.ones((8, 4)), np.ones((8, 1)), verbose=0).history
        >>> logs["loss_scale"], logs["skipped_steps"]
        ([128.0], [0.0])
    """
    if legacy_keras.is_layer(model):
        raise SettingError(
            "This takes a Keras 3 model, not one of tf-keras. Make a MixedPrecision, and call amp.step in "
            "your own loop or train_step."
        )
    if not isinstance(model, keras.Model):
        raise SettingError(f"Only a keras.Model has fit; got a {type(model).__name__}. Use MixedPrecision.")
    if type(model).train_step is not keras.Model.train_step:
        raise SettingError(
            f"{type(model).__name__} has its own train_step, which this would replace. Override compute_loss "
            "instead, or call amp.step in your train_step."
        )
    if settings.pop("auto_scale_loss", False):
        raise SettingError("auto_scale_loss would scale the loss a second time. Use Policy(loss_scale=...).")
    return _KerasRun(model, optimizer, policy, settings, scheduler=scheduler, edit_gradients=edit_gradients)


class _KerasRun(MixedPrecision):
    """A run that replaces its model's `train_step` until it is exported or the model is compiled again.

    It uses only the public methods of `MixedPrecision`. It is a subclass so that `export` can restore the model.
    """

    def __init__(
        self, model: keras.Model, optimizer: Any, policy: Policy, settings: dict[str, Any], **options: Any
    ) -> None:
        self._model = model
        self._strategy = strategies.common_strategy({v.path: unwrap(v) for v in model.weights})
        self._neutral = optimizer if isinstance(optimizer, Optimizer) else None
        with strategies.scope_of(self._strategy):
            if isinstance(optimizer, str | dict):
                optimizer = keras.optimizers.get(optimizer)
            if isinstance(optimizer, list | tuple):
                raise SettingError("fit takes one optimizer. For several, write the loop with amp.step.")
            super().__init__(model, optimizer, policy, **options)
            if self._neutral is not None:  # Callbacks look for the learning rate in a Keras optimizer.
                self._lr = self._neutral.lr
                with tf.device("CPU:0"):  # It is read before each batch, which must not wait for a GPU.
                    optimizer = keras.optimizers.SGD(float(self._lr))
            model.compile(optimizer=optimizer, auto_scale_loss=False, **settings)
        self._tracker = keras_models.loss_tracker(model)
        self._skips = new_cell((), "int32", strategy=self._strategy)
        self._traced_for: object = None
        self._layers: list[tuple[str, Any]] = []
        self._seen: Snapshot | None = None
        self._is_fitting = self._takes_alarms = False
        self._overrides = {
            "fit": self._fit,
            "train_step": self._train_step,
            "make_train_function": self._make_train_function,
            keras_models.LIST_RESULTS: self._list_results,
            keras_models.EPOCH_RESULTS: self._epoch_results,
            keras_models.WARN_OF_FREEZING: lambda: None,
        }
        vars(model).update(self._overrides)

    def export(self, *, averaged: bool = False) -> None:
        """End the run as `MixedPrecision.export` does, and return `fit` to Keras's own training step."""
        super().export(averaged=averaged)
        if self._is_current():
            self._detach()
            self._model.train_function = None

    def _is_current(self) -> bool:
        """Whether the model was not compiled again since. Each `compile` gives it a new loss tracker."""
        return keras_models.loss_tracker(self._model) is self._tracker

    def _detach(self) -> None:
        for name in self._overrides:
            vars(self._model).pop(name, None)

    def _fit(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        folders = backups.backup_folders([*args, *kwargs.values()]) if self._is_current() else []
        with (
            backups.carrying_state(model, folders, self._backup, self._resume),
            keras_slots.averages_by_variable(model.optimizer),
            swapped(self, "_is_fitting", True),
        ):
            return type(model).fit(model, *args, **kwargs)

    def _backup(self) -> dict[str, Any]:
        self._sync_learning_rate()
        return {**self.state_dict(), "skipped_steps": self._skips.numpy()}

    def _resume(self, state: dict[str, Any]) -> None:
        skips = state.pop("skipped_steps")
        self.load_state_dict(state)
        self._skips.load(skips)
        if self._neutral is not None:
            self._lr = self._neutral.lr

    def _list_results(self, logs: dict[str, Any]) -> Any:
        """Leave our logs out of what `train_on_batch` returns, which callers unpack by position."""
        own = {name: value for name, value in logs.items() if name not in _LOGS or not self._is_current()}
        return getattr(type(self._model), keras_models.LIST_RESULTS)(self._model, own)

    def _epoch_results(self, logs: dict[str, Any]) -> Any:
        """Raise what a GPU has recorded, before any callback can save the model."""
        if self._is_fitting and self._is_current() and devices.has_gpu():
            self.check()
        results = getattr(type(self._model), keras_models.EPOCH_RESULTS)(self._model, logs)
        # Given logs that are no metrics, older releases of Keras would put tensors into the history.
        return {k: float(v) if tf.is_tensor(v) and v.shape == () else v for k, v in results.items()}

    def _make_train_function(self, force: bool = False) -> Any:
        model = self._model
        if not self._is_current():
            self._detach()
            return model.make_train_function(force)
        if model.train_function is None or force:
            self._traced_for = self._seen = None
            model.train_function = self._train
        return model.train_function

    def _follow_model(self) -> None:
        """Make Keras's own train function again, if a callback or the user has changed the model."""
        model = self._model
        now = [(id(unwrap(v)), v.trainable, id(v.constraint)) for v in model.variables], outline([model])
        if (now, keras_policies(self._layers)) != self._traced_for:
            self._layers = Structure([model]).layers
            self.trainable_names  # noqa: B018 - the run takes the change in, which it cannot do inside a replica
            type(model).make_train_function(model, force=True)
            self._run_batches, model.train_function = model.train_function, self._train
            self._traced_for = now, keras_policies(self._layers)
        self._seen = Snapshot([model], [layer for _, layer in self._layers])

    def _train(self, iterator: Any) -> Any:
        if self._seen is None or not self._seen.is_current():
            self._follow_model()
        self._sync_learning_rate()
        try:
            with swapped(self, "_takes_alarms", True):
                logs = dict(self._run_batches(iterator))
        except tf.errors.OpError:
            self.check()  # It also undoes the step that failed.
            raise
        alarms = logs.pop(_ALARMS)
        if not (self._is_fitting and devices.has_gpu()):  # There it would wait for the batch to end.
            self._reader.deliver(alarms, alarms)
        return (
            logs if self._strategy is None else {**logs, **keras_models.results_of_all_replicas(self._model)}
        )

    def _sync_learning_rate(self) -> None:
        """Keep a neutral optimizer's learning rate equal to the one that callbacks see, whichever changed."""
        if self._neutral is None:
            return
        shown = np.float32(self._model.optimizer.learning_rate.numpy())
        if shown != np.float32(self._lr):
            self._neutral.lr = float(shown)
        elif self._neutral.lr != self._lr:
            self._model.optimizer.learning_rate = self._neutral.lr
        self._lr = self._neutral.lr

    def _train_step(self, data: Any) -> dict[str, Any]:
        model = self._model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        size = tf.shape(next(part for part in tf.nest.flatten(x) if part is not None))[0]
        outputs = []  # Returned as the step's extras, the outputs would lose their Keras masks.

        def loss_fn() -> tf.Tensor:
            outputs.append(keras_models.call_for_training(model, x))
            return keras_models.training_loss(model, x, y, outputs[0], sample_weight)

        # A short batch is split unevenly among replicas, so each counts by its size.
        report = self.step(loss_fn, weight=1 if self._strategy is None else size)
        # A replica may get none of it, and the mean of no losses is NaN in older releases of Keras.
        self._tracker.update_state(tf.where(size > 0, report.loss, 0.0), sample_weight=size)
        skips = self._skips.read() + tf.cast(report.skipped, tf.int32)
        self._skips.write(skips)
        predicted = map_floating(lambda t: keras_models.with_mask_of(t, tf.cast(t, tf.float32)), outputs[0])
        logs = model.compute_metrics(x, y, predicted, sample_weight=sample_weight)
        if self._takes_alarms:
            logs, self._reader = {**logs, _ALARMS: report.fields["alarms"]}, report.reader
        return {**logs, "loss_scale": report.scale, "skipped_steps": tf.cast(skips, tf.float32)}
