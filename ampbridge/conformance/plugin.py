"""The pytest plugin. Every pytest run loads it, so it adds one option and fixtures with prefixed names."""

from collections.abc import Iterator

import pytest

from ampbridge.backend.discovery import is_installed, plugins, refused_modes
from ampbridge.conformance.harness import Harness
from ampbridge.spec.errors import PluginError

_LEFT_OUT = pytest.StashKey[dict[str, None]]()
"""The refusals of the modes in which this session runs no test."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--ampbridge-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="the backend that ampbridge's conformance tests run on (default: all that are installed)",
    )


def _backends(config: pytest.Config) -> list[str]:
    found = plugins()
    installed = [name for name, framework in found.frameworks.items() if is_installed(framework)]
    names: list[str] = config.getoption("--ampbridge-backend") or installed
    if not names:
        raise pytest.UsageError(
            "ampbridge's conformance tests need a backend, and no framework is installed."
        )
    for name in names:
        try:
            found.loaded(name)
        except PluginError as error:
            raise pytest.UsageError(str(error)) from error
        if name not in found.workloads:
            raise pytest.UsageError(f"The plugin for {name!r} lacks the hook ampbridge_workloads.")
    return names


def offered_modes(config: pytest.Config, backend: str) -> list[str]:
    """The modes that the installed release can offer. The session's summary names the others."""
    framework = plugins().loaded(backend)
    refused = refused_modes(framework)
    config.stash.setdefault(_LEFT_OUT, {}).update(dict.fromkeys(refused.values()))
    return [mode for mode in framework.modes if mode not in refused]


def pytest_terminal_summary(terminalreporter: "pytest.TerminalReporter", config: pytest.Config) -> None:
    for refusal in config.stash.get(_LEFT_OUT, {}):
        terminalreporter.write_line(f"ampbridge left out a mode: {refusal}", yellow=True)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """`ampbridge_mode` is each (backend, mode), and `ampbridge_eager_mode` each backend's first."""
    for fixture, end in (("ampbridge_mode", None), ("ampbridge_eager_mode", 1)):
        if fixture in metafunc.fixturenames:
            names = _backends(metafunc.config)
            pairs = [(name, mode) for name in names for mode in offered_modes(metafunc.config, name)[:end]]
            metafunc.parametrize(fixture, pairs, ids="-".join)


def _harness(backend: str, mode: str) -> Iterator[Harness]:
    opened = plugins().workloads[backend].kit(mode)
    if opened is None:
        pytest.fail(f"The plugin for {backend!r} has no kit. Implement Workloads.kit.", pytrace=False)
    with opened as kit:
        yield Harness(kit)


@pytest.fixture
def ampbridge_rig(ampbridge_mode: tuple[str, str]) -> Iterator[Harness]:
    yield from _harness(*ampbridge_mode)


@pytest.fixture
def ampbridge_eager_rig(ampbridge_eager_mode: tuple[str, str]) -> Iterator[Harness]:
    yield from _harness(*ampbridge_eager_mode)
