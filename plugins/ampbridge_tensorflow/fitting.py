"""Keras's `compile` and `fit`. The model keeps its class and its config, so it saves as an ordinary one."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ampbridge import MixedPrecision, Policy, SettingError
from ampbridge.optim import Optimizer
from ampbridge_tensorflow import private, strategies
from ampbridge_tensorflow.region import each
from ampbridge_tensorflow.structure import stored
from ampbridge_tensorflow.tensors import new_cell

_OVERRIDDEN = ("train_step", "make_train_function")


def compile(
    model: keras.Model,
    policy: Policy,
    optimizer: Any = "rmsprop",
    *,
    scheduler: Any = None,
    edit_gradients: Any = None,
    **settings: Any,
) -> MixedPrecision:
    """`model.compile(optimizer, **settings)`, after which `model.fit` trains under `policy`.

    It returns the run, for `save`, `load`, `flush` and `export`. Compiling the model again ends it.
    """
    if not isinstance(model, keras.Model):
        raise SettingError(f"Only a keras.Model has fit; got a {type(model).__name__}. Use MixedPrecision.")
    if type(model).train_step is not keras.Model.train_step:
        raise SettingError(
            f"{type(model).__name__} has its own train_step, which this would replace. Override compute_loss "
            "instead, or call amp.step in your train_step."
        )
    if settings.pop("auto_scale_loss", False):
        raise SettingError("auto_scale_loss would scale the loss a second time. Use Policy(loss_scale=...).")
    return _Fitting(model, optimizer, policy, settings, scheduler=scheduler, edit_gradients=edit_gradients)


class _Fitting(MixedPrecision):
    def __init__(
        self, model: keras.Model, optimizer: Any, policy: Policy, settings: dict[str, Any], **options: Any
    ) -> None:
        self._model = model
        self._strategy = strategies.common_strategy({v.path: stored(v) for v in model.weights})
        self._neutral = optimizer if isinstance(optimizer, Optimizer) else None
        with strategies.scope_of(self._strategy):
            if isinstance(optimizer, str | dict):
                optimizer = keras.optimizers.get(optimizer)
            if isinstance(optimizer, list | tuple):
                raise SettingError("fit takes one optimizer. For several, write the loop with amp.step.")
            super().__init__(model, optimizer, policy, **options)
            if self._neutral is not None:  # Callbacks look for the rate in a Keras optimizer.
                self._rate = self._neutral.lr
                optimizer = keras.optimizers.SGD(float(self._rate))
            model.compile(optimizer=optimizer, auto_scale_loss=False, **settings)
        self._tracker = private.loss_tracker(model)
        self._skips = new_cell((), "int32", strategy=self._strategy)
        vars(model).update(train_step=self._train_step, make_train_function=self._make_train_function)

    def export(self, *, averaged: bool = False) -> None:
        super().export(averaged=averaged)
        if self._is_current():
            self._detach()
            self._model.train_function = None

    def _is_current(self) -> bool:
        """Each `compile` gives a model a new tracker."""
        return private.loss_tracker(self._model) is self._tracker

    def _detach(self) -> None:
        for name in _OVERRIDDEN:
            vars(self._model).pop(name, None)

    def _make_train_function(self, force: bool = False) -> Any:
        model = self._model
        if not self._is_current():
            self._detach()
            return model.make_train_function(force)
        if model.train_function is None or force:
            type(model).make_train_function(model, force)
            run_batches = model.train_function

            def train(iterator: Any) -> Any:
                self._follow_rate()
                logs = run_batches(iterator)
                self.check()  # Nobody reads the reports in Keras's graph.
                return logs if self._strategy is None else {**logs, **model.get_metrics_result()}

            model.train_function = train
        return model.train_function

    def _follow_rate(self) -> None:
        """Keep a neutral optimizer's rate and the one that callbacks see the same, whichever was changed."""
        if self._neutral is None:
            return
        shown = np.float32(self._model.optimizer.learning_rate.numpy())
        if shown != np.float32(self._rate):
            self._neutral.lr = float(shown)
        elif self._neutral.lr != self._rate:
            self._model.optimizer.learning_rate = self._neutral.lr
        self._rate = self._neutral.lr

    def _train_step(self, data: Any) -> dict[str, Any]:
        model = self._model
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        size = tf.shape(next(part for part in tf.nest.flatten(x) if part is not None))[0]
        outputs = []  # Not the step's extras, which would lose their Keras masks.

        def loss_fn() -> tf.Tensor:
            outputs.append(private.call_for_training(model, x))
            return private.training_loss(model, x, y, outputs[0], sample_weight)

        # A short batch is split unevenly among replicas.
        report = self.step(loss_fn, weight=1 if self._strategy is None else size)
        self._tracker.update_state(report.loss, sample_weight=size)
        skips = self._skips.read() + tf.cast(report.skipped, tf.int32)
        self._skips.write(skips)
        predicted = each(lambda t: private.with_mask_of(t, tf.cast(t, tf.float32)), outputs[0])
        logs = model.compute_metrics(x, y, predicted, sample_weight=sample_weight)
        return {**logs, "loss_scale": report.scale, "skipped_steps": tf.cast(skips, tf.float32)}
