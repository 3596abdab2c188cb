"""Where JAX and the layer libraries define the operations that a policy names by kind.

Private: the names of their files and of some inner functions. These operations reach a trace as bare arithmetic, so
only the Python functions that made it tell what it is.
"""

import functools
import inspect
from collections.abc import Sequence
from pathlib import PurePath
from types import CodeType

import jax

from ampbridge.backend import word_table

_FLAX = word_table(
    norm="""_compute_stats _normalize BatchNorm.__call__ LayerNorm.__call__ RMSNorm.__call__ GroupNorm.__call__
    InstanceNorm.__call__"""
)
_KINDS = {
    "jax/_src/nn/functions.py": word_table(
        softmax="softmax _softmax _softmax_deprecated _softmax_jvp log_softmax",
        activation="relu gelu silu sigmoid",
        norm="standardize",
        sloped="leaky_relu elu",
        unrounded="selu",
    ),
    "flax/nnx/nn/normalization.py": _FLAX,
    "flax/linen/normalization.py": _FLAX,
    "equinox/nn/_normalisation.py": word_table(norm="LayerNorm.__call__ GroupNorm.__call__ RMSNorm.__call__"),
    "equinox/nn/_batch_norm.py": word_table(norm="BatchNorm.__call__"),
}

ATTENTION_WEIGHTS = "dot_product_attention_weights"
ATTENTION_MODULES = {"nnx": "flax.nnx.nn.attention", "linen": "flax.linen.attention"}
"""Each calls its own function of that name, which also applies the dropout."""


@functools.cache
def _functions_in(file: str) -> dict[str, str]:
    path = PurePath(file).as_posix()
    if file == inspect.unwrap(jax.nn.softmax).__code__.co_filename:  # It has moved between releases.
        path = "jax/_src/nn/functions.py"
    return next((kinds for ending, kinds in _KINDS.items() if path.endswith(ending)), {})


def kind_of(callers: Sequence[CodeType]) -> str | None:
    """The kind of the innermost known function.

    `sloped` is for the activations that have a float32 setting, and `unrounded` for one that calls such an activation
    with a constant of its own.
    """
    for code in callers:
        if kind := _functions_in(code.co_filename).get(code.co_qualname):
            return kind
    return None
