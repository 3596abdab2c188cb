"""Adapters for TensorFlow's own optimizers: those of Keras, and those of `tf.compat.v1.train`."""
