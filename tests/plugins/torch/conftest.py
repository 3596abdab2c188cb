import os
import sys
import tempfile

import pytest
import torch

from ampbridge_torch.devices import default_device
from ampbridge_torch.testing.kit import TorchKit
from support import THOROUGH


def pytest_configure(config):
    """Make the whole session cheaper, the conformance tests included."""
    if not THOROUGH:
        # Dynamo still traces each step into one graph. AOTAutograd and inductor run in test_compiling.py.
        TorchKit.compiler = "eager"
    if sys.dont_write_bytecode:  # Every child process would compile torch's sources again.
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=cache.name)


@pytest.fixture(autouse=True)
def device(request):
    """Every test makes its tensors on CUDA where there is one, unless it is marked `cpu`, from the same seed."""
    torch.manual_seed(0)
    if default_device().type == "cpu" or request.node.get_closest_marker("cpu"):
        yield torch.device("cpu")
        return
    if "simulated_cuda" in sys.modules and (needs := request.node.get_closest_marker("not_simulated")):
        pytest.skip(f"the simulated device has no {needs.args[0]}")
    with default_device():
        yield default_device()
