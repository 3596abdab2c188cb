"""The private attributes of `paddle.Model` and its callbacks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from paddle.hapi.model import _update_input_info

from ampbridge import optim
from ampbridge.backend import Tensor
from ampbridge_paddle.scopes import overriding


class NeutralOptimizerAdapter:
    """Lets Paddle's callbacks read and set the learning rate of an optimizer from `ampbridge.optim`."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._neutral = optimizer

    def get_lr(self) -> float:
        return self._neutral.lr

    def set_lr(self, lr: float) -> None:
        self._neutral.lr = lr

    _learning_rate = property(get_lr, set_lr)

    def state_dict(self) -> dict[str, Any]:
        """Return no state, because the moments are saved in ampbridge's own checkpoint."""
        return {}


def record_input_shapes(model: Any, inputs: Sequence[Tensor]) -> None:
    """Record the inputs as Paddle's `train_batch` does, so that `save(training=False)` knows their shapes."""
    model._adapter._input_info = _update_input_info(list(inputs))
    if model._input_info is None:
        model._update_inputs()


def saving_on_every_replica(checkpoint: Any) -> AbstractContextManager[None]:
    """Make a ModelCheckpoint call `save` in every process, and not only in each machine's first."""
    return overriding(checkpoint, _is_save=lambda: checkpoint.model and checkpoint.save_dir)
