import pytest
import torch

from ampbridge_torch.devices import default_device


@pytest.fixture(autouse=True)
def device():
    """Every test makes its tensors on CUDA where there is one, from the same seed."""
    torch.manual_seed(0)
    if default_device().type == "cpu":
        yield default_device()
        return
    with default_device():
        yield default_device()
