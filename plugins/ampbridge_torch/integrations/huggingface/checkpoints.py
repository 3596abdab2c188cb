"""The run's file in a Trainer's checkpoint folder, and the float32 model that `save_model` writes."""

import contextlib
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ampbridge import AmpWarning, CheckpointError, MixedPrecision
from ampbridge_torch.autocast.rounding import HALF_TYPES

FILE_NAME = "ampbridge.safetensors"


def _has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def save(amp: MixedPrecision, model: Any, folder: str) -> None:
    """The base under adapters is left out. Other frozen weights stay, since resuming reads only this file."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    amp.save(Path(folder, FILE_NAME), frozen=not _has_adapters(model))


def load(amp: MixedPrecision, folder: str) -> None:
    amp.load(Path(folder, FILE_NAME))


def inspect(folder: str, processes: int) -> None:
    """Refuse a folder that cannot be resumed, before anything is loaded. `load` checks the run's own file."""

    def refusal(cause: str) -> CheckpointError:
        return CheckpointError(f"Cannot resume from {folder}: {cause}. Nothing was loaded.")

    if not Path(folder).is_dir():
        raise refusal("it is not a folder")
    if not Path(folder, FILE_NAME).is_file():
        by_stock = Path(folder, "optimizer.pt").exists()
        cause = "transformers' own Trainer wrote it" if by_stock else "it was saved with save_only_model"
        raise refusal(
            f"it has no {FILE_NAME}, so {cause}, or it is incomplete. To start a new run from its weights, "
            "load them with from_pretrained"
        )
    if not Path(folder, "trainer_state.json").is_file():
        raise refusal("it has no trainer_state.json, so it is incomplete")
    names = [f"rng_state_{index}.pth" for index in range(processes)] if processes > 1 else ["rng_state.pth"]
    present = [name for name in names if Path(folder, name).exists()]
    for name in present:
        if not _is_whole(Path(folder, name)):
            raise refusal(f"its {name} is damaged")
    if present != names:
        warnings.warn(
            f"{folder} lacks {min(set(names) - set(present))}, as when it was saved by another number of "
            "processes. Dropout will not draw what the unbroken run drew.",
            AmpWarning,
            stacklevel=2,
        )


def _is_whole(path: Path) -> bool:
    """Whether the checksums of a file from `torch.save` hold. The Trainer reads it only after the weights."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False


@contextlib.contextmanager
def in_float32(amp: MixedPrecision, model: Any) -> Iterator[None]:
    """For a block, the half parameters that `save_pretrained` writes hold their masters, on the host."""
    halves = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.dtype in HALF_TYPES and (parameter.requires_grad or not _has_adapters(model))
    }
    masters = amp.model_state.read(halves) if halves else {}
    stored = {name: parameter.data for name, parameter in halves.items()}
    config: Any = getattr(model, "config", None)
    dtype = getattr(config, "dtype", None)
    try:
        for name, parameter in halves.items():
            parameter.data = torch.from_numpy(masters.pop(name)).float()
        yield
    finally:
        for name, parameter in halves.items():
            parameter.data = stored[name]
        if halves and dtype is not None:  # `save_pretrained` has noted the type that it found.
            config.dtype = dtype
