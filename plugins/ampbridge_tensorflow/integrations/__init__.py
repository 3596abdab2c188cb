"""Adapters that let a trainer, such as Keras's `fit`, run the core's step."""
