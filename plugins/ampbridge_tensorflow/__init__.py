"""ampbridge's plugin for TensorFlow and Keras 3. This module loads without them; the others import them."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ampbridge import Policy
from ampbridge.backend import Backend, Framework, Kit, Trainer, Workload, Workloads, hookimpl

if TYPE_CHECKING:
    from ampbridge_tensorflow.integrations.keras_fit import compile as compile


def __getattr__(name: str) -> Any:
    if name != "compile":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    TensorFlow().require_release()
    from ampbridge_tensorflow.integrations.keras_fit import compile

    return compile


class TensorFlow(Framework):
    """How the core recognises TensorFlow's models and optimizers, and gets a backend for them."""

    name = "tensorflow"
    module = "tensorflow"
    install = "pip install tensorflow"
    oldest_releases = MappingProxyType({"tensorflow": "2.18", "keras": "3.6"})
    modes = ("eager", "graph", "xla", "v1")
    features = ("kahan", "stochastic", "moments", "fp8")

    def is_model(self, candidate: object) -> bool:
        import tensorflow as tf

        keras = sys.modules.get("keras")
        return isinstance(candidate, tf.Module) or (keras is not None and isinstance(candidate, keras.Layer))

    def is_optimizer(self, candidate: object) -> bool:
        import tensorflow as tf

        from ampbridge_tensorflow.private import legacy_keras

        keras = sys.modules.get("keras")
        in_keras = keras is not None and isinstance(candidate, keras.Optimizer)
        in_keras = in_keras or legacy_keras.is_optimizer(candidate)
        return in_keras or isinstance(candidate, tf.compat.v1.train.Optimizer)

    def backend(self, models: Sequence[object], policy: Policy) -> Backend:
        from ampbridge_tensorflow.backend import TensorFlowBackend

        return TensorFlowBackend(models, policy)

    def version(self) -> str:
        import tensorflow as tf

        return str(tf.__version__)

    def has_half_kernels(self, dtype: str) -> bool:
        from ampbridge_tensorflow.devices import has_half_kernels

        return has_half_kernels(dtype)


class TensorFlowWorkloads(Workloads):
    """TensorFlow's part in `ampbridge verify` and in the conformance tests."""

    backend = "tensorflow"
    names = ("bert", "conv", "dropout", "linear", "mlp")

    def trainer(self, workload: Workload, mode: str, thorough: bool) -> AbstractContextManager[Trainer]:
        from ampbridge_tensorflow.testing.workloads import trainer

        return trainer(workload, mode)

    def kit(self, mode: str) -> AbstractContextManager[Kit]:
        from ampbridge_tensorflow.testing.kit import open_kit

        return open_kit(mode)


@hookimpl
def ampbridge_framework() -> Framework:
    """Register TensorFlow as a framework.

    Returns:
        Its description. Making that does not import TensorFlow.
    """
    return TensorFlow()


@hookimpl
def ampbridge_workloads() -> Workloads:
    """Register the models that test the plugin.

    Returns:
        The workloads and the conformance kit.
    """
    return TensorFlowWorkloads()
