import collections
import gc
import os
from importlib.metadata import EntryPoint, version
from importlib.util import find_spec

import pytest

from ampbridge.backend.discovery import plugins
from ampbridge.conformance.harness import Harness
from support import THOROUGH, TUTORIAL


def pytest_configure(config):
    """Make the whole session cheaper, the conformance tests included. Most of it is tracing and compiling."""
    gc.set_threshold(50_000)
    if not THOROUGH and find_spec("jax"):  # LLVM's optimisations. XLA's own, which drop roundings, still run.
        flags = ["--xla_backend_optimization_level=0"]
        # TensorFlow reads these flags too, and may abort at one that its XLA lacks.
        if version("jax").startswith("0.10.") and not find_spec("tensorflow"):
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])


def pytest_collection_finish(session):
    gc.freeze()  # Otherwise each full collection walks through all that importing the frameworks made.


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


HALVED = {
    "tests/plugins/tensorflow/": 2,
    "tests/plugins/jax/": 3,
    "tests/plugins/paddle/": 4,
    "tests/porting/frameworks/": 2,
    "tests/equivalence/frameworks/": 4,
}
"""Here each case builds graphs, so of a test with this many cases or more `make test` runs every other one."""


def pytest_collection_modifyitems(config, items):
    if THOROUGH:
        return
    spared, cases = {item for item in items if item.get_closest_marker("long")}, collections.defaultdict(list)
    for item in items:
        if item not in spared and item.nodeid.startswith(tuple(HALVED)):
            cases[item.nodeid.partition("[")[0]].append(item)
    for test, own in cases.items():
        if len(own) < next(least for folder, least in HALVED.items() if test.startswith(folder)):
            continue
        # Unlike a plain stride, the parity of the bits meets both values of every parameter that has two.
        spared.update(item for place, item in enumerate(own) if place.bit_count() % 2)
    config.hook.pytest_deselected(items=[item for item in items if item in spared])
    items[:] = [item for item in items if item not in spared]
