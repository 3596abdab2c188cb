import pytest

from ampbridge.backend.discovery import is_installed, plugins
from ampbridge.conformance.rig import Rig

GRAPHS = [("tensorflow", "v1"), ("tensorflow", "xla"), ("paddle", "pir"), ("torch", "compile")]


def pytest_generate_tests(metafunc):
    if "graph_rig" in metafunc.fixturenames:
        installed = [name for name, framework in plugins().frameworks.items() if is_installed(framework)]
        wanted = metafunc.config.getoption("--ampbridge-backend") or installed
        metafunc.parametrize(
            "graph_rig", [pair for pair in GRAPHS if pair[0] in wanted], indirect=True, ids="-".join
        )


@pytest.fixture
def graph_rig(request):
    backend, mode = request.param
    with plugins().workloads[backend].kit(mode) as kit:
        yield Rig(kit), backend
