"""Switching dropout off, where a framework draws other masks in half precision than in float32."""

import contextlib
import re
from collections.abc import Iterable, Iterator

_DROPS = re.compile("Drop|Stochastic|Noise")
"""The class names of layers that do nothing else."""
_RATES = ("p", "rate", "stddev")


@contextlib.contextmanager
def switched_off(layers: Iterable[object]) -> Iterator[None]:
    """Set the layers' rates to 0. Every framework, and nearly every model, keeps them as attributes of these names."""
    rates = []
    for layer in layers:
        own, names = getattr(layer, "__dict__", {}), _RATES if _DROPS.search(type(layer).__name__) else ()
        rates += [
            (own, n, value)
            for n, value in own.items()
            if type(value) is float and ("drop" in n or n in names)
        ]
    try:
        for own, name, _ in rates:
            own[name] = 0.0
        yield
    finally:
        for own, name, value in rates:
            own[name] = value
