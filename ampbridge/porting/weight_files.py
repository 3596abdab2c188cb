"""A safetensors file as the source of `copy_weights`: a checkpoint of ampbridge, or another program's weights."""

import os
from collections.abc import Collection, Sequence
from typing import Any

from ampbridge.backend import Array, Piece
from ampbridge.files import checkpoint_file, tensor_file
from ampbridge.layouts import foreign
from ampbridge.layouts.pairing import pair_pieces
from ampbridge.layouts.pairs import Pairing
from ampbridge.spec import checks
from ampbridge.spec.errors import CheckpointError, SettingError
from ampbridge.training import checkpoint


class WeightFile:
    """The tensors of one file, or of several shards. `framework` is known once they are paired."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]], layout: str | None) -> None:
        self._name = checks.printable(os.fspath(paths[0]))
        self.framework = layout and checks.choice("layout", layout, foreign.LAYOUTS)
        self._arrays: dict[str, Array] = {}
        self._pieces: Sequence[Piece] | None = None
        for path in paths:
            try:
                self._add(path, is_alone=len(paths) == 1)
            except (CheckpointError, OSError) as error:
                raise _refusal(
                    checks.printable(os.fspath(path)), getattr(error, "strerror", None) or error
                ) from error

    def _add(self, path: str | os.PathLike[str], *, is_alone: bool) -> None:
        metadata = tensor_file.metadata_of(path)
        if checkpoint_file.is_checkpoint(metadata):
            if not is_alone:
                raise CheckpointError("it is a whole checkpoint, and no shard")
            self.framework, self._pieces, self._arrays = checkpoint.weights_in(checkpoint_file.checked(path))
            return
        arrays = tensor_file.floats_of(path)
        if twice := arrays.keys() & self._arrays.keys():
            raise CheckpointError(f"an earlier shard holds {checks.shown(min(twice))} too")
        self._arrays |= arrays
        self.framework = self.framework or foreign.FORMAT_LAYOUTS.get(metadata.get("format", ""))

    def pairing(self, target: Sequence[Piece], mapping: Any) -> Pairing:
        if self._pieces is not None:
            return pair_pieces(self._pieces, target, mapping)
        shapes = {name: array.shape for name, array in self._arrays.items()}
        try:
            pairing, self.framework = foreign.pair_file(shapes, target, mapping, self.framework)
        except SettingError as error:
            raise _refusal(self._name, error) from error
        return pairing

    def read(self, names: Collection[str]) -> dict[str, Array]:
        return {name: self._arrays[name] for name in names}


def _refusal(name: str, cause: object) -> SettingError:
    return SettingError(f"Cannot copy the weights of {name}: {str(cause).rstrip('.')}. Nothing was copied.")
