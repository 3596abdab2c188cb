"""Which devices have half-precision kernels."""

from ampbridge.backend import HALF_TYPES
from ampbridge_paddle.private import places


def has_half_kernels(dtype: str, place: places.Place | None = None) -> bool:
    """Return whether a place, by default Paddle's own, computes products in `dtype`. A CPU has only float32."""
    place = places.default() if place is None else place
    return dtype not in HALF_TYPES or (not places.is_cpu(place) and places.supports(place, dtype))
