"""ampbridge's plugin for PyTorch. This module loads without torch; all the others import it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType

from ampbridge import Policy
from ampbridge.backend import Backend, Framework, Kit, Trainer, Workload, Workloads, hookimpl


class Torch(Framework):
    """Recognises torch's modules and optimizers, and makes the backend of each run."""

    name = "torch"
    module = "torch"
    install = "pip install torch"
    modes = ("eager", "compile")
    usual_mode = "compile"
    features = ("kahan", "stochastic", "moments", "fp8")
    oldest_releases = MappingProxyType({"torch": "2.6"})

    def is_model(self, candidate: object) -> bool:
        import torch

        return isinstance(candidate, torch.nn.Module)

    def is_optimizer(self, candidate: object) -> bool:
        import torch

        return isinstance(candidate, torch.optim.Optimizer)

    def backend(self, models: Sequence[object], policy: Policy) -> Backend:
        from ampbridge_torch.backend import TorchBackend

        return TorchBackend(models, policy)

    def version(self) -> str:
        import torch

        return str(torch.__version__)

    def has_half_kernels(self, dtype: str) -> bool:
        from ampbridge_torch.devices import default_device, has_half_kernels

        return has_half_kernels(default_device(), dtype)


class TorchWorkloads(Workloads):
    """Supplies the torch models that `ampbridge verify` and the conformance tests train."""

    backend = "torch"
    names = ("bert", "conv", "dropout", "linear", "mlp")

    def trainer(self, workload: Workload, mode: str, thorough: bool) -> AbstractContextManager[Trainer]:
        from ampbridge_torch.testing.workloads import TorchTrainer

        return nullcontext(TorchTrainer(workload, mode, thorough))

    def kit(self, mode: str) -> AbstractContextManager[Kit]:
        from ampbridge_torch.testing.kit import TorchKit

        return nullcontext(TorchKit(mode))


@hookimpl
def ampbridge_framework() -> Framework:
    """Register the plugin.

    Returns:
        The backend `torch`, with the modes `eager` and `compile`.
    """
    return Torch()


@hookimpl
def ampbridge_workloads() -> Workloads:
    """Register the plugin's test models.

    Returns:
        The models of the backend `torch`.
    """
    return TorchWorkloads()
