"""The number formats that a policy can name. A new format is one more row of `FORMATS`.

Other code asks this table for a format's range and precision, and does not compare names.
"""

import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError


@dataclass(frozen=True)
class NumberFormat:
    """The facts about one floating-point format.

    Args:
        name: The canonical name, which is also NumPy's.
        aliases: Other spellings that a policy accepts.
        dtype: The NumPy type that holds it.
        is_half: Whether it takes 16 bits.
        largest: The largest finite value.
        smallest_normal: Below this magnitude, values lose digits.
        unit_roundoff: The largest relative error of one rounding.
        overflow_threshold: The least magnitude that rounds to infinity.
        has_narrow_range: Whether it has fewer exponent bits than float32, so that it needs loss scaling
            and a weight can overflow it.
    """

    name: str
    aliases: tuple[str, ...]
    dtype: np.dtype[Any]
    is_half: bool
    largest: float
    smallest_normal: float
    unit_roundoff: float
    overflow_threshold: float
    has_narrow_range: bool


def _row(scalar_type: Any, *aliases: str) -> NumberFormat:
    info = ml_dtypes.finfo(scalar_type)
    return NumberFormat(
        info.dtype.name,
        aliases,
        info.dtype,
        is_half=info.bits == 16,
        largest=float(info.max),
        smallest_normal=float(info.smallest_normal),
        unit_roundoff=float(info.eps) / 2,
        overflow_threshold=(float(info.max) + 2.0**info.maxexp) / 2,
        has_narrow_range=info.nexp < np.finfo(np.float32).nexp,
    )


FORMATS = {
    row.name: row
    for row in (
        _row(np.float16, "fp16", "f16", "half"),
        _row(ml_dtypes.bfloat16, "bf16"),
        _row(np.float32, "fp32", "f32"),
    )
}
HALF_TYPES = tuple(name for name, row in FORMATS.items() if row.is_half)


def canonical(value: object) -> object:
    """The name of a format as people spell it, such as `fp16`, `BF16` or `torch.float16`. Anything else stays."""
    word = value.strip().lower().rpartition(".")[2] if isinstance(value, str) else None
    return next((name for name, row in FORMATS.items() if word in (name, *row.aliases)), value)


def dtype_name(value: object) -> str:
    if isinstance(value, str) and re.search("fp8|float8|e4m3|e5m2", value.lower()):
        raise SettingError(
            f"dtype must be one of {', '.join(FORMATS)}; got {checks.shown(value)}. FP8 is a setting of its own, "
            "as in Policy('bfloat16', fp8='tensorwise')."
        )
    return checks.choice("dtype", canonical(value), FORMATS)
