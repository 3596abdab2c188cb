"""The global random generators of TensorFlow and Keras."""

from collections.abc import Callable
from typing import Any

from keras.src.backend.common import global_state
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops

_KERAS = "global_seed_generator"


def save() -> Callable[[], None]:
    """Return a function that puts them back as they are now. One that has not been made yet is dropped again."""
    eager = context.context()
    # After `tf.random.set_seed`, each stateful operation takes its own seed from this Python generator.
    seeds: Any = getattr(eager, "_rng", None) if eager._seed is not None else None
    position = None if seeds is None else seeds.getstate()
    tensorflows, kerass = stateful_random_ops.global_generator, global_state.get_global_attribute(_KERAS)
    states = [(g.state, g.state.numpy()) for g in (tensorflows, kerass) if g is not None]

    def restore() -> None:
        if seeds is not None and seeds.getstate() != position:
            seeds.setstate(position)
            eager.clear_kernel_cache()  # A kernel that has had one of those seeds would go on from where it is.
        stateful_random_ops.global_generator = tensorflows
        global_state.set_global_attribute(_KERAS, kerass)
        for variable, value in states:
            variable.assign(value)

    return restore
