"""The core's tests need no framework: they train with the tutorial's backend."""

from importlib.metadata import EntryPoint

import pytest

from ampbridge.backend.discovery import plugins
from ampbridge.conformance.rig import Rig
from support import TUTORIAL


@pytest.fixture(scope="module")
def rig():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TUTORIAL)
        if "tiny" not in plugins().frameworks:
            plugins().add(EntryPoint("tiny", "ampbridge_tiny", "ampbridge"))
        with plugins().workloads["tiny"].kit("eager") as kit:
            yield Rig(kit)
    plugins.cache_clear()
