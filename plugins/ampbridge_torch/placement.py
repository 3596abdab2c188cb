"""Where a run keeps its own state, and what the update may ask of that device."""

from collections.abc import Callable, Sequence

import torch

FUSING_DEVICES = ("cpu", "cuda")
"""Where fused optimizers obey `grad_scale` and `found_inf`. Apple's take both and ignore them."""


def on_host(device: torch.device) -> bool:
    """Whether the device is the CPU, where reading a value needs no device sync."""
    return bool(device.type == "cpu")


def home_of(parameters: Sequence[torch.Tensor], earlier: torch.device | None) -> torch.device:
    """The device of the loss scale and the reports: the `earlier` accelerator, or else the first that trains."""
    first = min(
        parameters, key=lambda p: (on_host(p.device), p.device != earlier, not p.requires_grad), default=None
    )
    return torch.device("cpu") if first is None else first.device


def has_float64(device: torch.device) -> bool:
    try:
        torch.empty((), dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def fuses_updates(device: torch.device) -> bool:
    return device.type in FUSING_DEVICES


def save_generators(device: torch.device) -> Callable[[], None]:
    """Return a function that puts the random generators of the host and of a CUDA device back as they are now."""
    host = torch.get_rng_state()
    own = torch.cuda.get_rng_state(device) if device.type == "cuda" and not is_capturing(device) else None

    def restore() -> None:
        torch.set_rng_state(host)
        if own is not None:
            torch.cuda.set_rng_state(own, device)

    return restore


def is_capturing(device: torch.device) -> bool:
    """Whether operations are going into a CUDA graph, and so do not run now."""
    return bool(device.type == "cuda" and torch.cuda.is_current_stream_capturing())
