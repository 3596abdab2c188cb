from pathlib import Path

import pytest

from support import output_of


@pytest.mark.long
def test_keras_on_torch_trains_as_keras_does_and_rolls_its_statistics_back():
    script = Path(__file__).with_name("keras_on_torch.py")
    assert output_of(script, env={"KERAS_BACKEND": "torch", "CUDA_VISIBLE_DEVICES": ""}) == "trained\n"
