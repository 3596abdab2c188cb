"""The hooks that a plugin implements. Its entry point, in the group `ampbridge`, names their module.

That module must import without its framework, and must not import it: every installed plugin is loaded
whichever framework the user works in.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import pluggy

from ampbridge.backend.interface import Backend
from ampbridge.backend.kit import Kit
from ampbridge.backend.workload import Trainer, Workload
from ampbridge.spec.policy import Policy
from ampbridge.spec.scale import ScaleRule

hookspec = pluggy.HookspecMarker("ampbridge")
hookimpl = pluggy.HookimplMarker("ampbridge")


class Framework(ABC):
    """A framework that a plugin supports."""

    name: str
    """What `--backend` takes."""
    module: str
    """The framework's top-level module. Nothing is asked of the plugin until the user has imported it."""
    install: str
    """The command that installs the framework."""
    modes: Sequence[str]
    """The eager mode first."""

    @abstractmethod
    def is_model(self, candidate: object) -> bool:
        """Return whether `candidate` is a model of this framework."""

    @abstractmethod
    def is_optimizer(self, candidate: object) -> bool:
        """Return whether `candidate` is one of this framework's own optimizers."""

    @abstractmethod
    def backend(self, models: Sequence[object], policy: Policy) -> Backend:
        """Inspect the models of a new run, and change nothing yet.

        Args:
            models: One model or several. With several, the names of their weights start with `0.`, `1.`.
            policy: The run's policy.

        Returns:
            The run's backend.

        Raises:
            AmpError: If the models cannot be trained under the policy.
        """

    @abstractmethod
    def version(self) -> str:
        """Import the framework and the rest of the plugin, and return the framework's version."""

    @abstractmethod
    def has_half_kernels(self, dtype: str) -> bool:
        """Return whether `native` products in `dtype` use the default device's kernels, not emulation."""


class Workloads(ABC):
    """A framework's models for the equivalence suite."""

    backend: str
    """The `Framework.name` that they run on."""
    names: Sequence[str]
    """The workloads that it has models for. Only `linear` is required."""

    @abstractmethod
    def trainer(self, workload: Workload, mode: str, thorough: bool) -> AbstractContextManager[Trainer]:
        """Build a workload's model.

        Args:
            workload: The starting weights and the settings.
            mode: One of `Framework.modes`.
            thorough: Whether to use the optimising compiler, however long it takes.

        Returns:
            A context that yields the trainer, and undoes whatever the mode set up.
        """

    def kit(self, mode: str) -> AbstractContextManager[Kit] | None:
        """Return the conformance tests' models in `mode`. With None, only the workloads can be tested."""
        return None


@hookspec
def ampbridge_framework() -> Framework | None:
    """Return the framework that this plugin supports."""


@hookspec
def ampbridge_workloads() -> Workloads | None:
    """Return this plugin's models for `ampbridge verify`."""


@hookspec
def ampbridge_scale_rules() -> Sequence[type[ScaleRule]] | None:
    """Return loss-scale rules, which policy files can then name by their `kind`."""
