"""Plain Python that several of the plugin's modules need."""

from typing import Any


def listed(value: Any) -> list[Any]:
    """Return as a list what Paddle takes as one value, several or None."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
