from importlib.metadata import EntryPoint

import pytest

from ampbridge.backend.discovery import plugins
from ampbridge.conformance.harness import Harness
from support import THOROUGH, TUTORIAL


@pytest.fixture(scope="module")
def harness():
    """The core's tests need no framework: they train with the tutorial's backend."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TUTORIAL)
        if "tiny" not in plugins().frameworks:
            plugins().add(EntryPoint("tiny", "ampbridge_tiny", "ampbridge"))
        with plugins().workloads["tiny"].kit("eager") as kit:
            yield Harness(kit)
    plugins.cache_clear()


@pytest.fixture
def mix_in(harness, monkeypatch):
    """A class decorator. The tutorial's backend takes that class's methods, for the runs of this test."""
    from ampbridge_tiny import backend

    def decorate(methods):
        monkeypatch.setattr(backend, "TinyBackend", type("Changed", (methods, backend.TinyBackend), {}))

    return decorate


def pytest_collection_modifyitems(config, items):
    if not THOROUGH:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]
