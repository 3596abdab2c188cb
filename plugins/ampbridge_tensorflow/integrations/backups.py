"""Putting a run's state into the files of Keras's `BackupAndRestore`, and into no others."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np

from ampbridge import AmpWarning
from ampbridge_tensorflow.private import Function, swapped


class _State(keras.Layer):
    """A layer whose saved variables are the run's state. The model holds it only while a backup is open."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(name="ampbridge")
        self._get: Function = lambda: state  # Keras would copy a dict attribute, and search it for layers.

    def save_own_variables(self, store: Any) -> None:
        arrays = dict(self._get())
        index = json.dumps([arrays.pop("header"), list(arrays)])
        store["index"] = np.frombuffer(index.encode(), np.uint8)
        for place, array in enumerate(arrays.values()):
            store[str(place)] = array

    def load_own_variables(self, store: Any) -> None:
        if "index" in list(store.keys()):
            header, names = json.loads(np.array(store["index"]).tobytes())
            self._get().update({name: np.array(store[str(i)]) for i, name in enumerate(names)}, header=header)


def backup_folders(arguments: Any) -> list[str]:
    """Return the folder of each `BackupAndRestore` among the arguments of `fit`."""
    found: list[Any] = []
    for argument in arguments:
        listed = argument.callbacks if isinstance(argument, keras.callbacks.CallbackList) else argument
        found += keras.tree.flatten(listed) if isinstance(listed, list | tuple) else [listed]
    return [os.fspath(c.backup_dir) for c in found if isinstance(c, keras.callbacks.BackupAndRestore)]


@contextlib.contextmanager
def carrying_state(
    model: keras.Model,
    folders: list[str],
    collect: Callable[[], dict[str, Any]],
    restore: Callable[[dict[str, Any]], None],
) -> Iterator[None]:
    """Inside the block, the weights files in these folders hold the run's state too.

    Args:
        model: The model that `fit` trains.
        folders: The folders of the backups.
        collect: Returns the state, as arrays and a header.
        restore: Loads such a state.
    """
    save: Function = model.save_weights
    load: Function = model.load_weights

    def is_backup(path: Any) -> bool:
        return os.path.normpath(os.path.dirname(path)) in map(os.path.normpath, folders)

    def save_weights(filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_backup(filepath):
            return save(filepath, *args, **kwargs)
        with swapped(model, "ampbridge", _State(collect())):
            return save(filepath, *args, **kwargs)

    def load_weights(filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_backup(filepath):
            return load(filepath, *args, **kwargs)
        state: dict[str, Any] = {}
        with swapped(model, "ampbridge", _State(state)):
            load(filepath, *args, **kwargs)
        if state:
            return restore(state)
        return warnings.warn(
            f"The backup {os.fspath(filepath)} holds no ampbridge state, so the loss scale and the state of an "
            "optimizer from ampbridge.optim start again.",
            AmpWarning,
            stacklevel=2,
        )

    with swapped(model, "save_weights", save_weights), swapped(model, "load_weights", load_weights):
        yield
