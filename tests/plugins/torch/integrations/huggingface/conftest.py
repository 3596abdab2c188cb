import gc
import sys

import pytest
from accelerate.state import AcceleratorState, GradientState


@pytest.fixture(scope="module", autouse=True)
def cheap_collections():
    """Every `train` collects garbage, and would walk all of transformers' own objects again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its settings for the whole process."""
    if "simulated_cuda" in sys.modules:
        pytest.skip("the simulated device has no generator state, which the Trainer saves")

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    yield
    reset()
