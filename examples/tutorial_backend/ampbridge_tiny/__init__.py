"""The hooks. This module is loaded for every user of ampbridge, so it imports no framework."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ampbridge import Policy
from ampbridge.backend import Backend, Framework, Kit, Trainer, Workload, Workloads, hookimpl


class Tiny(Framework):
    name = "tiny"
    module = "tinynet"
    install = "pip install ./examples/tutorial_backend"
    modes = ("eager", "select")
    features = ("kahan",)  # It needs nothing of a backend.

    def is_model(self, candidate: object) -> bool:
        import tinynet

        return isinstance(candidate, tinynet.Model)

    def is_optimizer(self, candidate: object) -> bool:
        return False  # tinynet has none of its own

    def backend(self, models: Sequence[Any], policy: Policy) -> Backend:
        from ampbridge_tiny.backend import TinyBackend

        return TinyBackend(models, policy)

    def version(self) -> str:
        import ampbridge_tiny.backend  # noqa: F401 - it must load for the backend to be usable

        return "1.0"

    def has_half_kernels(self, dtype: str) -> bool:
        return False


class TinyWorkloads(Workloads):
    backend = "tiny"
    names = ("linear", "mlp")

    def trainer(self, workload: Workload, mode: str, thorough: bool) -> AbstractContextManager[Trainer]:
        from ampbridge_tiny.testing import TinyTrainer

        return nullcontext(TinyTrainer(workload, mode))

    def kit(self, mode: str) -> AbstractContextManager[Kit]:
        from ampbridge_tiny.testing import TinyKit

        return nullcontext(TinyKit(mode))


@hookimpl
def ampbridge_framework() -> Framework:
    return Tiny()


@hookimpl
def ampbridge_workloads() -> Workloads:
    return TinyWorkloads()
