"""Finding plugins. Each is loaded on its own, so that a broken one is named and the others still work."""

import functools
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points

import pluggy

from ampbridge.backend import hooks
from ampbridge.backend.hooks import Framework, Workloads
from ampbridge.backend.releases import ModeUnavailable, ReleaseTooOld
from ampbridge.spec import checks
from ampbridge.spec.errors import PluginError, SettingError
from ampbridge.spec.scale import DynamicScale, ScaleRule, StaticScale


@dataclass
class Plugins:
    frameworks: dict[str, Framework] = field(default_factory=dict)
    workloads: dict[str, Workloads] = field(default_factory=dict)
    scale_rules: dict[str, type[ScaleRule]] = field(
        default_factory=lambda: {DynamicScale.kind: DynamicScale, StaticScale.kind: StaticScale}
    )
    broken: dict[str, str] = field(default_factory=dict)
    """Entry-point name to a message with the cause and the cure."""

    def add(self, entry: EntryPoint) -> None:
        try:
            self._load(entry)
        except Exception as error:
            package = entry.dist.name if entry.dist else entry.module
            self.broken[entry.name] = (
                f"The plugin {entry.name!r} ({entry.value}) is broken: {type(error).__name__}: {error}. "
                f"Repair or uninstall the package {package}."
            )

    def _load(self, entry: EntryPoint) -> None:
        manager = pluggy.PluginManager("ampbridge")
        manager.add_hookspecs(hooks)
        plugin = entry.load()
        manager.register(plugin, entry.name)
        manager.check_pending()
        if not manager.get_hookcallers(plugin):
            raise TypeError("it has no function marked with ampbridge.backend.hookimpl")
        frameworks = {_checked(f).name: f for f in manager.hook.ampbridge_framework()}
        workloads = {w.backend: w for w in manager.hook.ampbridge_workloads()}
        rules = {r.kind: r for group in manager.hook.ampbridge_scale_rules() for r in group}
        taken = (frameworks.keys() & self.frameworks.keys()) | (rules.keys() & self.scale_rules.keys())
        if taken:
            raise ValueError(f"the name {min(taken)!r} already belongs to another plugin")
        self.frameworks |= frameworks
        self.workloads |= workloads
        self.scale_rules |= rules

    def loaded(self, name: str) -> Framework:
        """The framework of that name, imported and ready; else a PluginError."""
        if name not in self.frameworks:
            known = f"There is no backend {name!r}; the plugins here are {', '.join(self.frameworks)}."
            raise PluginError(self.broken.get(name, known + checks.suggestion(name, self.frameworks)))
        framework = self.frameworks[name]
        try:
            framework.require_release()
            framework.version()
        except ReleaseTooOld:
            raise
        except Exception as error:
            raise PluginError(
                f"The backend {name!r} cannot load: {type(error).__name__}: {error}. "
                f"Install its framework with: {framework.install}"
            ) from error
        return framework

    def in_use(self) -> list[Framework]:
        """The frameworks that the user has imported. No object can belong to another."""
        return [f for f in self.frameworks.values() if sys.modules.get(f.module) is not None]

    def for_models(self, models: Sequence[object]) -> Framework:
        owners = {self._owner(model).name for model in models}
        if len(owners) > 1:
            raise SettingError(
                f"The models belong to {' and '.join(sorted(owners))}; make one MixedPrecision for each."
            )
        return self.loaded(owners.pop())

    def _owner(self, model: object) -> Framework:
        failures = list(self.broken.values())
        # Last first, so that a plugin for a subclass of a bundled framework's models can claim them.
        for framework in reversed(self.in_use()):
            try:
                if framework.is_model(model):
                    return framework
                failures += filter(None, [framework.advice_on(model)])
            except Exception as error:
                failures.append(_why_it_failed(framework, error))
        kind = f"{type(model).__module__}.{type(model).__qualname__}"
        raise SettingError(
            f"No plugin knows a model of type {kind}. Pass a model of {', '.join(self.frameworks)} as the "
            f"first argument, or install a plugin for its framework. {' '.join(failures)}".strip()
        )


def _why_it_failed(framework: Framework, error: Exception) -> str:
    """Why a plugin could not tell whether a model is its own. An old release may lack the very class."""
    try:
        framework.require_release()
    except Exception as cause:
        if isinstance(cause, ReleaseTooOld):
            return str(cause)
    return f"The plugin {framework.name!r} failed to look at it: {error!r}."


def _checked(framework: object) -> Framework:
    if not isinstance(framework, Framework):
        raise TypeError(f"ampbridge_framework returned {checks.shown(framework)}, not a Framework")
    for attribute in ("name", "module", "install", "modes"):
        if not getattr(framework, attribute, None):
            raise TypeError(f"its Framework has no {attribute}")
    return framework


def is_installed(framework: Framework) -> bool:
    try:
        return importlib.util.find_spec(framework.module) is not None
    except (ImportError, ValueError):
        return framework.module in sys.modules


def lacking_modules(workloads: Workloads) -> list[str]:
    return [name for name in workloads.needs if importlib.util.find_spec(name) is None]


def refused_modes(framework: Framework) -> dict[str, str]:
    """The modes that a loaded framework's release cannot offer, each with the words that refuse it."""
    refused = {}
    for mode in framework.modes:
        try:
            framework.require_mode(mode)
        except ModeUnavailable as error:
            refused[mode] = str(error)
    return refused


@functools.cache
def plugins() -> Plugins:
    """The installed plugins, loaded on first use: those shipped with ampbridge, then the others."""
    found = Plugins()
    entries = entry_points(group="ampbridge")
    for entry in sorted(entries, key=lambda e: e.dist is None or e.dist.name != "ampbridge"):
        found.add(entry)
    return found
