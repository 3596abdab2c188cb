import sys

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(autouse=True, scope="module")
def real_device():
    if "simulated_cuda" in sys.modules:
        pytest.skip("the simulated device has no generator state, which the Trainer saves")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its settings for the whole process."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()
