"""The hooks that a plugin implements. Its entry point, in the group `ampbridge`, names their module.

That module must import without its framework, and must not import it: every installed plugin is loaded
whichever framework the user works in.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType

import pluggy

from ampbridge.backend import releases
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
    """Every mode that the plugin has, the eager one first."""
    usual_mode: str | None = None
    """The mode that `MixedPrecision.compile` takes when it is given none, if that is always the same."""
    oldest_releases: Mapping[str, str] = MappingProxyType({})
    """The oldest release that the plugin supports of each module that it needs, as in `{"torch": "2.6"}`."""

    features: Collection[str] = ()
    """Which of `kahan`, `stochastic`, `moments` and `fp8` its backends serve. The core refuses the others by name."""

    @abstractmethod
    def is_model(self, candidate: object) -> bool:
        """Return whether `candidate` is a model of this framework."""

    def advice_on(self, candidate: object) -> str | None:
        """Return a sentence on how to train `candidate`, if it belongs to this framework and is not a model."""
        return None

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

    def unavailable_modes(self) -> Mapping[str, str]:
        """Return the modes that the installed release cannot offer, each with a sentence on what it needs.

        It is called after `version`, and should test for features rather than for a release's number.
        """
        return {}

    def require_release(self) -> None:
        """Raise a PluginError that names the release needed, if one older than `oldest_releases` is installed.

        The core calls it before `version`. Call it too where users import a module of the plugin themselves.
        """
        releases.require(self.oldest_releases)

    def require_mode(self, mode: str | None) -> None:
        """Raise a SettingError that names `mode`, if it is among the `unavailable_modes`.

        The core calls it in `compile` and `verify`. Call it too where a mode begins in another way.
        """
        name = self.usual_mode if mode is None else mode
        lacking = self.unavailable_modes()
        if isinstance(name, str) and name in lacking:
            others = ", ".join(other for other in self.modes if other not in lacking)
            raise releases.ModeUnavailable(
                f"{self.name} {self.version()} cannot offer the mode {name!r}. {lacking[name]} "
                f"The modes that it has are {others}."
            )


class Workloads(ABC):
    """A framework's models for the equivalence suite."""

    backend: str
    """The `Framework.name` that they run on."""
    names: Sequence[str]
    """The workloads that it has models for. Only `linear` is required."""
    needs: Sequence[str] = ()
    """The top-level modules, beside the framework's, that its models are made of."""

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
