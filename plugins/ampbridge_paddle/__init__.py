"""ampbridge's plugin for Paddle. Users need only `Model`, a `paddle.Model` that trains under a policy.

This module loads without Paddle, so that plugins can be listed cheaply. The other modules import it.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ampbridge import Policy
from ampbridge.backend import Backend, Framework, Kit, Trainer, Workload, Workloads, hookimpl

if TYPE_CHECKING:
    from ampbridge_paddle.integrations.hapi import Model as Model


def __getattr__(name: str) -> Any:
    if name != "Model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ampbridge_paddle.integrations.hapi import Model

    return Model


class Paddle(Framework):
    """Recognises Paddle's models and optimizers, and makes a backend for them."""

    name = "paddle"
    module = "paddle"
    install = "pip install paddlepaddle"
    modes = ("dygraph", "static", "pir", "to_static")
    features = ("kahan", "stochastic", "moments", "fp8")
    oldest_releases = MappingProxyType({"paddle": "3.0"})

    def is_model(self, candidate: object) -> bool:
        import paddle

        return isinstance(candidate, paddle.nn.Layer)

    def is_optimizer(self, candidate: object) -> bool:
        import paddle

        return isinstance(candidate, paddle.optimizer.Optimizer)

    def backend(self, models: Sequence[object], policy: Policy) -> Backend:
        from ampbridge_paddle.backend import PaddleBackend

        return PaddleBackend(models, policy)

    def version(self) -> str:
        import paddle

        return str(paddle.__version__)

    def has_half_kernels(self, dtype: str) -> bool:
        from ampbridge_paddle.devices import has_half_kernels

        return has_half_kernels(dtype)


class PaddleWorkloads(Workloads):
    """Paddle's models for `ampbridge verify` and the conformance tests."""

    backend = "paddle"
    names = ("bert", "conv", "dropout", "linear", "mlp")

    def trainer(self, workload: Workload, mode: str, thorough: bool) -> AbstractContextManager[Trainer]:
        from ampbridge_paddle.testing.workloads import trainer

        return trainer(workload, mode)

    def kit(self, mode: str) -> AbstractContextManager[Kit]:
        from ampbridge_paddle.testing.kit import kit

        return kit(mode)


@hookimpl
def ampbridge_framework() -> Framework:
    """Return the description of Paddle, for plugin discovery."""
    return Paddle()


@hookimpl
def ampbridge_workloads() -> Workloads:
    """Return Paddle's test models, for plugin discovery."""
    return PaddleWorkloads()
