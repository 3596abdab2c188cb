"""What the default device can do."""

import jax


def is_cpu() -> bool:
    return bool(jax.default_backend() == "cpu")


def has_half_kernels() -> bool:
    """On a CPU, XLA itself widens the operands of a half product, and rounds its result."""
    return not is_cpu()
