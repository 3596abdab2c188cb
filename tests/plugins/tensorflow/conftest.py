import gc

import keras  # noqa: F401


def pytest_configure(config):
    """Tracing makes millions of objects, and every collection would walk TensorFlow's and Keras's own again."""
    gc.freeze()
    gc.set_threshold(50_000)
