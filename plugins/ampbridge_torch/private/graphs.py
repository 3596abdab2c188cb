"""What inductor needs to know to replay a compiled step as a CUDA graph."""

from collections.abc import Mapping
from typing import Any

import torch


def compile_modes() -> list[str]:
    """The values that `torch.compile` takes for its `mode`."""
    from torch._inductor import list_mode_options

    return list(list_mode_options())


def replays(options: Mapping[str, Any]) -> bool:
    """Whether `torch.compile(**options)` uses CUDA graphs, each run of which overwrites the outputs of the last."""
    from torch._inductor import config, list_mode_options

    settings = {**list_mode_options(options.get("mode") or "default"), **(options.get("options") or {})}
    return options.get("backend") == "cudagraphs" or settings.get(
        "triton.cudagraphs", config.triton.cudagraphs
    )


def static(tensor: torch.Tensor) -> torch.Tensor:
    """Promise that a tensor keeps its address. A graph that writes to any other input is not captured.

    It is `torch._dynamo.mark_static_address`, without the second that importing dynamo takes.
    """
    if tensor.is_cuda:
        tensor._dynamo_static_input_type = "unguarded"
    return tensor
