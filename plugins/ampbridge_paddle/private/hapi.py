"""What `paddle.Model` and its callbacks keep to themselves."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from paddle.hapi.model import _update_input_info

from ampbridge import optim
from ampbridge.backend import Tensor
from ampbridge_paddle.private.optimizers import shadowing


class NeutralStandIn:
    """A neutral optimizer as Paddle's callbacks know one: by its rate."""

    def __init__(self, optimizer: optim.Optimizer) -> None:
        self._neutral = optimizer

    @property
    def _learning_rate(self) -> float:
        return self._neutral.lr

    @_learning_rate.setter
    def _learning_rate(self, rate: float) -> None:
        self._neutral.lr = rate

    def get_lr(self) -> float:
        return self._neutral.lr

    def set_lr(self, rate: float) -> None:
        self._neutral.lr = rate

    def state_dict(self) -> dict[str, Any]:
        """Its moments belong to the run."""
        return {}


def note_inputs(model: Any, inputs: Sequence[Tensor]) -> None:
    """As `train_batch` does, so that `save(training=False)` knows the shapes."""
    model._adapter._input_info = _update_input_info(list(inputs))
    if model._input_info is None:
        model._update_inputs()


@contextlib.contextmanager
def saving_on_every_replica(checkpoint: Any) -> Iterator[None]:
    """A ModelCheckpoint calls `save` only in each machine's first process."""
    with shadowing(checkpoint, _is_save=lambda: checkpoint.model and checkpoint.save_dir):
        yield
