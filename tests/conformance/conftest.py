import collections

import pytest

from ampbridge.backend.discovery import is_installed, plugins
from ampbridge.conformance.harness import Harness
from support import THOROUGH

GRAPHS = [("tensorflow", "v1"), ("tensorflow", "xla"), ("paddle", "pir"), ("torch", "compile")]


def pytest_generate_tests(metafunc):
    if "graph_harness" in metafunc.fixturenames:
        installed = [name for name, framework in plugins().frameworks.items() if is_installed(framework)]
        wanted = metafunc.config.getoption("--ampbridge-backend") or installed
        metafunc.parametrize(
            "graph_harness", [pair for pair in GRAPHS if pair[0] in wanted], indirect=True, ids="-".join
        )


@pytest.fixture
def graph_harness(request):
    backend, mode = request.param
    with plugins().workloads[backend].kit(mode) as kit:
        yield Harness(kit), backend


def pytest_collection_modifyitems(config, items):
    """Building a graph takes seconds, so a test's cases are dealt out among a backend's graph modes.

    Every test still runs in every mode, and every case both eagerly and in a graph.
    """
    cases, spared = collections.defaultdict(dict), []
    for item in items:
        if THOROUGH or "ampbridge_mode" not in item.fixturenames:
            continue
        backend, mode = item.callspec.params["ampbridge_mode"]
        if mode != plugins().frameworks[backend].modes[0]:
            cases[item.function, backend].setdefault(mode, []).append(item)
    for by_mode in cases.values():
        for turn, in_mode in enumerate(by_mode.values()):
            kept = in_mode[turn :: len(by_mode)] or [in_mode[turn % len(in_mode)]]
            spared += [item for item in in_mode if item not in kept]
    config.hook.pytest_deselected(items=spared)
    items[:] = [item for item in items if item not in spared]
