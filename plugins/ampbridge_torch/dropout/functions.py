"""torch's functions that have dropout, written out so that they take seeded masks."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from ampbridge import AmpError
from ampbridge.backend import float32_setting, word_set
from ampbridge_torch.autocast.arguments import Arguments, Keywords, is_complex, is_floating
from ampbridge_torch.autocast.rounding import HALF_TYPES
from ampbridge_torch.private import dispatcher

_OPERATORS = word_set("dropout feature_dropout alpha_dropout feature_alpha_dropout")
_BATCHED_AXES = {"dropout1d": 3, "dropout2d": 0, "dropout3d": 5}
"""With another number of axes, these take their input as one sample."""
DROPOUTS = frozenset([*_OPERATORS, *(f"{name}_" for name in _OPERATORS), *_BATCHED_AXES, "native_dropout"])

_SATURATION = 1.7580993408473766
"""The lowest value of SELU, without its sign."""


class Sites(Protocol):
    """What these functions need of the mode."""

    def draw(
        self, rate: float, shape: Sequence[int], device: torch.device, in_order: bool = False
    ) -> tuple[torch.Tensor, float]:
        """Take the next site. Return which elements are kept, and their factor."""

    def note_time_first(self, length: int, batch: int) -> None:
        """As in `Masks`."""


def dropout(sites: Sites, name: str, func: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Run one of `DROPOUTS`, from `torch.nn.functional` or as an operator."""
    names = ("input", "p", "training", "inplace")
    given = {**{names[position]: value for position, value in enumerate(args)}, **kwargs}
    x, rate, is_alpha = given["input"], given.get("p", 0.5), "alpha" in name
    trains = given.get("train", given.get("training", not is_alpha))
    if not (trains or trains is None) or not 0 < rate <= 1 or not (is_floating(x) or is_complex(x)):
        return func(*args, **kwargs)
    _require_dense(x)
    if name in _BATCHED_AXES or name.startswith("feature"):
        if name in _BATCHED_AXES:
            func(x, rate, False)  # for torch's errors and warnings about the shape
        elif x.ndim < 2:
            return func(*args, **kwargs)
        varying = 2 if _BATCHED_AXES.get(name, 0) in (0, x.ndim) else 1
        shape = [*x.shape[:varying], *[1] * (x.ndim - varying)]
        kept, scale = sites.draw(rate, shape, x.device, in_order=True)
    else:
        kept, scale = sites.draw(rate, x.shape, x.device)
        kept = torch.ones_like(x, dtype=torch.bool) & kept  # The result takes its strides from the mask.
    result = _alpha(x, kept, float32_setting(rate)) if is_alpha and scale else masked(x, kept, scale)
    if name == "native_dropout":
        return result, kept
    return x.copy_(result) if name.endswith("_") or given.get("inplace") else result


def masked(x: torch.Tensor, kept: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.where(kept, x * scale, 0)


def _alpha(x: torch.Tensor, kept: torch.Tensor, rate: float) -> torch.Tensor:
    gain = 1 / math.sqrt((_SATURATION**2 * rate + 1) * (1 - rate))
    return torch.where(kept, x, -_SATURATION) * gain + _SATURATION * gain * rate


def _require_dense(x: torch.Tensor) -> None:
    if x.is_nested or x.layout != torch.strided:
        raise AmpError(
            "Seeded dropout cannot number the elements of a nested or sparse tensor. Pad it, or leave seed out "
            "of the policy."
        )


def attention(
    sites: Sites,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """`scaled_dot_product_attention`. As in torch's `math` kernel, half operands are multiplied in float32."""
    _require_dense(query)
    device, dtype = query.device, query.dtype
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    wide = torch.float32 if dtype in HALF_TYPES else dtype
    compiles = torch.compiler.is_compiling()
    with torch.autocast(device.type, enabled=False) if compiles else dispatcher.without_autocast():
        query, key, value = [x.to(dtype).to(wide) for x in (query, key, value)]
        if enable_gqa:
            key, value = [x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value)]
        scores = (query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)) @ key.transpose(
            -2, -1
        )
        if is_causal:
            later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=device).triu(1)
            scores = scores.masked_fill(later, -math.inf)
        weights = scores.softmax(-1) if attn_mask is None else _masked_softmax(scores, attn_mask)
        weights = masked(weights, *sites.draw(dropout_p, weights.shape, device, in_order=True))
        return (weights @ value).to(dtype)


def _masked_softmax(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A query that may see no key gets zeros."""
    is_boolean = mask.dtype == torch.bool
    scores = torch.where(mask, scores, -math.inf) if is_boolean else scores + mask.to(scores.dtype)
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
