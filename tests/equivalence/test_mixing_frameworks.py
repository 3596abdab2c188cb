import keras
import paddle
import pytest
import torch

from ampbridge import MixedPrecision, Policy, SettingError, optim

MODELS = {
    "torch": lambda: torch.nn.Linear(1, 1),
    "tensorflow": lambda: keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]),
    "paddle": lambda: paddle.nn.Linear(1, 1),
}
OPTIMIZERS = {
    "torch": lambda: torch.optim.SGD(MODELS["torch"]().parameters()),
    "tensorflow": keras.optimizers.SGD,
    "paddle": lambda: paddle.optimizer.SGD(parameters=MODELS["paddle"]().parameters()),
}
PAIRS = [(a, b) for a in MODELS for b in MODELS if a != b]


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_an_optimizer_or_a_model_of_another_framework_is_refused(ours, theirs):
    with pytest.raises(SettingError, match=f"belongs to {ours}, but the optimizer belongs to {theirs}"):
        MixedPrecision(MODELS[ours](), OPTIMIZERS[theirs](), Policy("float16"))
    with pytest.raises(SettingError, match="one MixedPrecision for each"):
        MixedPrecision([MODELS[ours](), MODELS[theirs]()], optim.SGD(), Policy("float16"))
