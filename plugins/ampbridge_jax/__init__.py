"""ampbridge's plugin for JAX. This module loads without JAX; all the others import it."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from ampbridge import Policy
from ampbridge.backend import Backend, Framework, Kit, Trainer, Workload, Workloads, hookimpl

if TYPE_CHECKING:
    from ampbridge_jax.autocast.marks import float32
    from ampbridge_jax.functional import Functional
    from ampbridge_jax.pure_state import State
    from ampbridge_jax.trees import Tree

__all__ = ["Functional", "State", "Tree", "float32"]
_HOMES = {"Functional": "functional", "State": "pure_state", "Tree": "trees", "float32": "autocast.marks"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    Jax().require_release()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def _is_instance(candidate: object, module: str, name: str) -> bool:
    """Nothing is an instance of a class whose module has not been imported."""
    return isinstance(candidate, getattr(sys.modules.get(module), name, ()))


class Jax(Framework):
    """Recognises Flax NNX models and optax transformations, and makes the backend of each run."""

    name = "jax"
    module = "jax"
    install = "pip install jax flax optax"
    modes = ("eager", "jit")
    usual_mode = "jit"
    features = ("kahan", "stochastic", "moments", "fp8")
    oldest_releases = MappingProxyType({"jax": "0.10"})

    def is_model(self, candidate: object) -> bool:
        return _is_instance(candidate, "flax.nnx", "Module") or _is_instance(
            candidate, "ampbridge_jax.trees", "Tree"
        )

    def advice_on(self, candidate: object) -> str | None:
        is_module = _is_instance(candidate, "equinox", "Module") or _is_instance(
            candidate, "flax.linen", "Module"
        )
        if is_module or isinstance(candidate, dict):
            return "In JAX, train an Equinox model, Linen's parameters or a pytree with ampbridge_jax.Functional."
        return None

    def is_optimizer(self, candidate: object) -> bool:
        classes = ("optax", "GradientTransformation"), ("optax", "MultiSteps"), ("flax.nnx", "Optimizer")
        return any(_is_instance(candidate, *names) for names in classes)

    def backend(self, models: Sequence[object], policy: Policy) -> Backend:
        from ampbridge_jax.backend import JaxBackend

        return JaxBackend(models, policy)

    def version(self) -> str:
        import jax

        return str(jax.__version__)

    def has_half_kernels(self, dtype: str) -> bool:
        from ampbridge_jax.devices import has_half_kernels

        return has_half_kernels()


class JaxWorkloads(Workloads):
    """Supplies the Flax NNX models that `ampbridge verify` and the conformance tests train."""

    backend = "jax"
    names = ("bert", "conv", "dropout", "linear", "mlp")
    needs = ("flax",)

    def trainer(self, workload: Workload, mode: str, thorough: bool) -> AbstractContextManager[Trainer]:
        from ampbridge_jax.testing.workloads import JaxTrainer

        return nullcontext(JaxTrainer(workload, mode))

    def kit(self, mode: str) -> AbstractContextManager[Kit]:
        from ampbridge_jax.testing.kit import JaxKit

        return nullcontext(JaxKit(mode))


@hookimpl
def ampbridge_framework() -> Framework:
    """Register the plugin.

    Returns:
        The backend `jax`, with the modes `eager` and `jit`.
    """
    return Jax()


@hookimpl
def ampbridge_workloads() -> Workloads:
    """Register the plugin's test models.

    Returns:
        The models of the backend `jax`.
    """
    return JaxWorkloads()
