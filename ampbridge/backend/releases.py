"""Which release of a framework is installed, and whether it is older than a plugin needs.

Releases are asked of modules, since one module comes under many package names, such as tensorflow-cpu,
tf-nightly and paddlepaddle-gpu.
"""

import importlib
import importlib.metadata
import re
from collections.abc import Mapping

from ampbridge.spec.errors import PluginError, SettingError


class ReleaseTooOld(PluginError):
    """The framework is installed, in a release that its plugin does not support."""


class ModeUnavailable(SettingError):
    """The installed release of the framework cannot offer a mode that its plugin has."""


def numbers(release: str) -> tuple[int, ...]:
    """The first three numbers of a release. A preview or a vendor's build counts as the release itself."""
    found = re.match(r"\d+(\.\d+)*", release)
    return (*map(int, found[0].split(".") if found else ()), 0, 0, 0)[:3]


def _packages(module: str) -> list[str]:
    return sorted(set(importlib.metadata.packages_distributions().get(module, ())))


def _is_older(release: str, oldest: str) -> bool:
    """A build from source may have no number, or 0.0.0 as Paddle's has."""
    return (0, 0, 0) < numbers(release) < numbers(oldest)


def _installed(module: str, oldest: str) -> str:
    try:
        return str(getattr(importlib.import_module(module), "__version__", ""))
    except Exception:  # An old release may not even import, as beside today's NumPy.
        release = max(map(importlib.metadata.version, _packages(module)), key=numbers, default="")
        if not _is_older(release, oldest):
            raise  # A second attempt would fail on what this one left behind, and hide the cause.
        return release


def require(oldest: Mapping[str, str]) -> None:
    """Import the modules that `oldest` names, and raise ReleaseTooOld at the first that is older than it says."""
    for module, needed in oldest.items():
        if _is_older(found := _installed(module, needed), needed):
            wanted = " ".join(f"'{package}>={needed}'" for package in _packages(module) or [module])
            raise ReleaseTooOld(
                f"ampbridge needs {module} {needed} or later, and this Python has {found}. Upgrade it from "
                f"where you installed it, as in: pip install --upgrade {wanted}"
            )
