"""A safetensors file as the source of `copy_weights`."""

import numpy as np
import paddle
import pytest
import torch
from keras import layers as kl
from paddle import nn as pn
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save_file
from torch import nn as tn

from ampbridge import AmpWarning, MixedPrecision, Policy, SettingError, copy_weights, optim
from porting.frameworks.helpers import built, normal, scrambled
from porting.frameworks.test_pairing_right import PARTS, Conv1D

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")


@pytest.fixture
def saved(tmp_path):
    def save(model, name="model.safetensors", **metadata):
        save_file(model if isinstance(model, dict) else model.state_dict(), tmp_path / name, metadata or None)
        return tmp_path / name

    return save


def values(model):
    return [tensor.numpy().tobytes() for tensor in model.state_dict().values()]


def zoo(nn, batch_norm, conv, attention, lstm, container):
    layers = {
        "words": nn.Embedding(6, 6),
        "conv": conv(3, 3, 3),
        "bn": batch_norm(3),
        "attention": attention(6, 2),
    }
    return container(
        layers | {"rnn": lstm(6, 6, 2), "gru": nn.GRU(6, 6), "norm": nn.LayerNorm(6), "mix": nn.Linear(6, 6)}
    )


def torch_zoo():
    return scrambled(zoo(tn, tn.BatchNorm2d, tn.Conv2d, tn.MultiheadAttention, tn.LSTM, tn.ModuleDict))


def paddle_zoo():
    return zoo(pn, pn.BatchNorm2D, pn.Conv2D, pn.MultiHeadAttention, pn.LSTM, pn.LayerDict)


@pytest.mark.parametrize("how", ["metadata", "layout", "bfloat16", "shards", "checkpoint"])
def test_a_file_gives_what_its_model_gives(saved, tmp_path, how):
    original, expected, port = torch_zoo(), paddle_zoo(), paddle_zoo()
    if how == "bfloat16":
        path = saved(original.bfloat16(), format="pt")
    elif how == "shards":
        tensors = list(original.state_dict().items())
        path = [saved(dict(tensors[start::2]), f"{start}.safetensors", format="pt") for start in (0, 1)]
    elif how == "checkpoint":
        amp = MixedPrecision(
            original, torch.optim.Adam(original.parameters()), Policy("bfloat16", level="O2")
        )
        amp.save(path := tmp_path / "run.safetensors")
    else:
        path = str(saved(original, format="pt") if how == "metadata" else saved(original))
    copy_weights(original, expected)
    copy_weights(path, port, layout="torch" if how == "layout" else None)
    assert values(port) == values(expected)


def test_a_file_from_paddle_goes_into_torch(tmp_path):
    original, port, expected = paddle_zoo(), torch_zoo(), torch_zoo()
    save_arrays({name: tensor.numpy() for name, tensor in original.state_dict().items()}, tmp_path / "file")
    copy_weights(tmp_path / "file", port, layout="paddle")
    copy_weights(original, expected)
    assert values(port) == values(expected)


def test_shapes_can_show_the_layout(saved, tmp_path):
    original, x = scrambled(tn.Sequential(tn.Linear(3, 5), tn.Tanh(), tn.Linear(5, 5))), normal(2, 3)
    port, middle = (
        built(kl.Dense(5, "tanh"), kl.Dense(5)),
        pn.Sequential(pn.Linear(3, 5), pn.Tanh(), pn.Linear(5, 5)),
    )
    copy_weights(saved(original), middle)
    save_arrays({name: tensor.numpy() for name, tensor in middle.state_dict().items()}, tmp_path / "paddle")
    copy_weights(tmp_path / "paddle", port)
    np.testing.assert_allclose(port(x), original(torch.tensor(x)).detach(), atol=1e-6)
    save_arrays(
        {f"{layer.name}/{w.name}:0": w.numpy() for layer in port.layers for w in layer.weights},
        tmp_path / "keras",
    )
    back = tn.Sequential(tn.Linear(3, 5), tn.Tanh(), tn.Linear(5, 5))
    copy_weights(tmp_path / "keras", back)
    assert values(back) == values(original)


def test_what_is_ambiguous_is_refused(saved):
    port = pn.Sequential(pn.Linear(4, 4))
    before = values(port)
    with pytest.raises(SettingError, match="fit torch and paddle.*layout="):
        copy_weights(saved(tn.Sequential(tn.Linear(4, 4))), port)
    two = saved(tn.ModuleDict({"b": tn.Linear(4, 4), "a": tn.Linear(4, 4)}), format="pt")
    with pytest.raises(SettingError, match="A file has no order"):
        copy_weights(two, pn.Sequential(port[0], pn.Linear(4, 4)))
    with pytest.raises(SettingError, match="needs a model"):
        copy_weights(two, port, example=(normal(2, 4),))
    assert values(port) == before


def test_a_file_that_mixes_layouts_as_gpt_2_does(saved):
    original = scrambled(tn.ModuleDict({"qkv": Conv1D(8, 24), "out": Conv1D(8, 8)}))
    path, port, expected = (
        saved(original, format="pt"),
        pn.MultiHeadAttention(8, 2),
        pn.MultiHeadAttention(8, 2),
    )
    with pytest.raises(SettingError, match="no partner.*\n.*out.weight"):
        copy_weights(path, port, {"qkv": PARTS})
    copy_weights(path, port, {"qkv": PARTS, "out": "output"})
    copy_weights(original, expected, {"qkv": PARTS, "out": "output"})
    assert values(port) == values(expected)


def test_a_flattened_feature_map_is_warned_of(saved):
    path = saved(tn.Sequential(tn.Conv2d(3, 2, 1), tn.Flatten(), tn.Linear(8, 1)), format="pt")
    with pytest.warns(AmpWarning, match="follow a Flatten"):
        copy_weights(path, built(kl.Conv2D(2, 1), kl.Flatten(), kl.Dense(1), shape=(2, 2, 3)))


def test_a_bad_file_is_refused_by_its_cause(saved, tmp_path):
    model, port = tn.Linear(3, 2), pn.Linear(3, 2)
    torch.save(model.state_dict(), tmp_path / "pickle")
    paddle.save(port.state_dict(), str(tmp_path / "pdparams"))
    (tmp_path / "cut").write_bytes(saved(model).read_bytes()[:-3])
    saved({"weight": torch.ones(2, 3, dtype=torch.int8)}, "quantized")
    model.bias.requires_grad = False
    MixedPrecision(model, optim.SGD(0.1), Policy("bfloat16")).save(tmp_path / "partial", frozen=False)
    causes = {
        "pickle": "never opens",
        "pdparams": "never opens",
        "cut": "cut off",
        "quantized": "is quantized",
    }
    for name, cause in (
        causes | {"absent": "No such file", "": "not a regular file", "partial": "frozen"}
    ).items():
        with pytest.raises(SettingError, match=f"{cause}.*Nothing was copied"):
            copy_weights(tmp_path / name, port)
    with pytest.raises(SettingError, match="layout must be"):
        copy_weights(saved(model), port, layout="jax")
