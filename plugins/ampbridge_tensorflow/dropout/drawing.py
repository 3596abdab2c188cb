"""Making a mask with TensorFlow's own Philox kernel, which gives the bits of `ampbridge.backend.philox`."""

from typing import Any

import numpy as np
import tensorflow as tf

from ampbridge.backend import Tensor
from ampbridge_tensorflow.dropout import sites
from ampbridge_tensorflow.dropout.seeding import Seeding

_WORD = 2**32
_PHILOX = 1


def words(sizes: Any, seed: int, replica: Any, step: Any, site: Any) -> tf.Tensor:
    """Return a site's words as a uint32 tensor of these sizes. The counter's parts may be integer tensors."""
    replica, step, site = (tf.cast(part, tf.int64) for part in (replica, step, site))
    counter = tf.cast(tf.stack([replica * _WORD, site * _WORD + step]), tf.uint64)
    key = tf.constant(np.array([seed], np.uint64))
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=sizes, key=key, counter=counter, alg=_PHILOX, dtype=tf.uint32
    )


def _sizes(x: tf.Tensor, noise_shape: Any) -> tuple[Any, list[int | None]]:
    """Return the mask's sizes, and as much of them as is known while tracing."""
    if noise_shape is None:
        return tf.shape(x), x.shape.as_list() if x.shape.rank else []
    if not tf.is_tensor(noise_shape):
        sizes = [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(noise_shape)]
        noise_shape = (
            tf.stack([tf.cast(size, tf.int32) for size in sizes]) if sizes else tf.zeros(0, tf.int32)
        )
    known = tf.TensorShape(noise_shape) if tf.executing_eagerly() else tf.fill(noise_shape, False).shape
    return noise_shape, known.as_list() if known.rank else []


def _replica() -> Any:
    context = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
    return 0 if context is None else context.replica_id_in_sync_group


def kept(seeding: Seeding, x: tf.Tensor, rate: float | Tensor, noise_shape: Any) -> tuple[tf.Tensor, Any]:
    """Take the next site, and return which elements of `x` it keeps and what it multiplies them by.

    Args:
        seeding: This thread's.
        x: The dropout's input.
        rate: A number above 0, or a graph's tensor.
        noise_shape: As in `tf.nn.dropout`.
    """
    masks, is_late = seeding.masks, tf.is_tensor(rate)
    (step, site), (sizes, known) = sites.reached(masks), _sizes(x, noise_shape)
    in_order = seeding.in_attention or len(known) != x.shape.rank
    draw = masks.draw(0.0 if is_late else rate, known, in_order=in_order)
    ordered = sizes if draw.axes is None else tf.gather(sizes, draw.axes)
    drawn = words(ordered, draw.seed, _replica(), step, site)
    if is_late:
        rate = tf.cast(tf.cast(rate, tf.float32), tf.float64)
        keeps = tf.cast(drawn, tf.int64) >= tf.cast(rate * _WORD, tf.int64)
        scale = tf.math.reciprocal_no_nan(1 - rate)
        sites.move_to(masks, step, tf.cast(site, tf.int64) + tf.cast(rate > 0, tf.int64))
    else:
        least = tf.constant(np.uint32(draw.threshold % _WORD))
        keeps, scale = (drawn < least if draw.threshold == _WORD else drawn >= least), draw.scale
        if tf.is_tensor(site):
            sites.move_to(masks, step, site + 1)
    return keeps if draw.axes is None else tf.transpose(keeps, np.argsort(draw.axes)), scale
