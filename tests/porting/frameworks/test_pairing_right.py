"""Copying is right or loud: names, `example=`, mappings that split and join, and `compare` after such a copy."""

import keras
import numpy as np
import paddle
import pytest
import tensorflow as tf
import torch
from keras import layers as kl
from paddle import nn as pn
from torch import nn as tn

from ampbridge import AmpWarning, MixedPrecision, Policy, SettingError, copy_weights, optim, record
from ampbridge.comparison.compare import compare_files
from ampbridge.comparison.report.verdict import verdict_lines
from porting.frameworks.helpers import built, normal, scrambled

pytestmark = pytest.mark.filterwarnings("error::ampbridge.AmpWarning")


def assert_same(original, y, *inputs):
    expected = original.eval()(*map(torch.tensor, inputs)).detach()
    np.testing.assert_allclose(
        y.detach().numpy() if hasattr(y, "detach") else y.numpy(), expected, atol=2e-5, rtol=2e-5
    )


def attend(q, k, v):
    heads = (x.unflatten(-1, (2, 4)).transpose(1, 2) for x in (q, k, v))
    return tn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)


class Attention(tn.Module):
    """Its projections are declared as key, value, query and output, under these names."""

    def __init__(self, *names):
        super().__init__()
        for name in names:
            self.add_module(name, tn.Linear(8, 8))
        scrambled(self)

    def forward(self, x):
        *projections, output = self.children()
        k, v, q = (layer(x) for layer in projections)
        return output(attend(q, k, v))


class Fused(tn.Module):
    """One matrix for query, key and value, stored as GPT-2 stores it or as a linear layer with its heads apart."""

    def __init__(self, interleaved=False):
        super().__init__()
        self.interleaved, self.qkv, self.out = (
            interleaved,
            tn.Linear(8, 24) if interleaved else Conv1D(8, 24),
            Conv1D(8, 8),
        )
        scrambled(self)

    def forward(self, x):
        if self.interleaved:
            return self.out(
                attend(*(part.flatten(2) for part in self.qkv(x).unflatten(-1, (2, 3, 4)).unbind(-2)))
            )
        return self.out(attend(*self.qkv(x).chunk(3, -1)))


class Conv1D(tn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = (
            tn.Parameter(torch.zeros(inputs, outputs)),
            tn.Parameter(torch.zeros(outputs)),
        )

    def forward(self, x):
        return tn.functional.linear(x, self.weight.T, self.bias)


class BuiltIn(tn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return self.inner(x, x, x)[0]


def test_names_inside_built_in_attention_beat_order():
    original, port, x = (
        Attention("k_proj", "v_proj", "q_proj", "out_proj"),
        pn.MultiHeadAttention(8, 2),
        normal(2, 3, 8),
    )
    copy_weights(original, port)
    assert_same(original, port(paddle.to_tensor(x)), x)


@pytest.mark.parametrize("make", [lambda: pn.MultiHeadAttention(8, 2), BuiltIn])
def test_an_example_tells_query_key_and_value_apart(make):
    original, port, x = Attention("a", "b", "c", "d"), make(), normal(2, 3, 8)
    with pytest.warns(AmpWarning, match="Only their order.*example="):
        copy_weights(original, port)
    assert {pair.by for pair in copy_weights(original, port, example=(x,)).pairs} == {"example"}
    assert_same(original, port((torch.tensor if make is BuiltIn else paddle.to_tensor)(x)), x)


class Residual(tn.Module):
    def __init__(self):
        super().__init__()
        self.shortcut = tn.Sequential(tn.Conv2d(4, 4, 1), tn.BatchNorm2d(4))
        self.main = tn.Sequential(
            tn.Conv2d(4, 4, 1), tn.BatchNorm2d(4), tn.ReLU(), tn.Conv2d(4, 4, 1), tn.BatchNorm2d(4)
        )
        self.norm, self.head = tn.LayerNorm((4, 4, 4)), tn.Linear(64, 3)

    def forward(self, x):
        return self.head(self.norm(self.main(x) + self.shortcut(x)).flatten(1))


def keras_residual(epsilon=1e-5):
    def unit(x, epsilon=1e-5):
        return kl.BatchNormalization(momentum=0.9, epsilon=epsilon)(kl.Conv2D(4, 1)(x))

    x = keras.Input((4, 4, 4))
    y = kl.LayerNormalization((1, 2, 3), epsilon=1e-5)(unit(x) + unit(kl.ReLU()(unit(x)), epsilon))
    return keras.Model(x, kl.Dense(3)(kl.Flatten()(y)))


def test_an_example_pairs_branches_and_moves_channels():
    original, port, x = scrambled(Residual()), keras_residual(), normal(2, 4, 4, 4)
    statistics = original.main[1].running_mean.clone()
    copy_weights(original, port, example=x)
    assert original.training
    assert original.main[1].running_mean.equal(statistics)
    assert_same(original, port(np.moveaxis(x, 1, -1)), x)
    back = Residual()
    copy_weights(port, back, example=(np.moveaxis(x, 1, -1),))
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_failed_copy_names_the_first_layer_and_changes_nothing():
    original, port = scrambled(Residual()), keras_residual(epsilon=0.1)
    before = [weight.tobytes() for weight in port.get_weights()]
    with pytest.raises(
        SettingError, match=r"first layer that differs is 'main.4'.*epsilon 1e-05 in the source and 0.1"
    ):
        copy_weights(original, port, example=(normal(2, 4, 4, 4),))
    with pytest.raises(SettingError, match="source cannot run the example"):
        copy_weights(original, port, example=(normal(2, 5),))
    assert [weight.tobytes() for weight in port.get_weights()] == before


class Gated(tn.Module):
    """Two heads, which it computes in either order, or their product through a last layer."""

    def __init__(self, *names, backwards=False):
        super().__init__()
        self.backwards = backwards
        for name in names:
            self.add_module(name, tn.Linear(3, 3))

    def forward(self, x):
        first, second, *last = self.children()
        a, b = (second(x), first(x))[::-1] if self.backwards else (first(x), second(x))
        return last[0](a.sigmoid() * b) if last else (a, b)


def test_outputs_are_compared_by_their_places():
    original, port, x = Gated("mean", "spread"), Gated("a", "b", backwards=True), normal(2, 3)
    copy_weights(original, port, example=x)
    assert port.a.weight.equal(original.mean.weight)
    with pytest.raises(SettingError, match="Nothing was copied"):
        copy_weights(original, port, {"mean": "b", "spread": "a"}, example=x)


def test_a_last_layer_of_zeros_hides_nothing():
    original, port = Gated("gate", "up", "down"), Gated("a", "b", "c", backwards=True)
    tn.init.zeros_(original.down.weight)
    copy_weights(original, port, example=normal(2, 3))
    assert port.a.weight.equal(original.gate.weight)
    assert not original.down.weight.any()
    assert not port.c.weight.any()


def test_an_example_that_cannot_tell_is_no_proof():
    with pytest.warns(AmpWarning, match="example does not tell"):
        copy_weights(Attention("a", "b", "c", "d"), BuiltIn(), example=normal(2, 1, 8))
    original = tn.Sequential(tn.Conv2d(3, 2, 1, bias=False), tn.Flatten(), tn.Linear(8, 1))
    port = built(kl.Conv2D(2, 1, use_bias=False), kl.Flatten(), kl.Dense(1), shape=(2, 2, 3))
    with pytest.warns(AmpWarning, match="follow a Flatten"):
        copy_weights(original, port, example=np.zeros((1, 3, 2, 2)))


def test_a_generator_builds_its_feature_map_in_its_own_layout():
    original = scrambled(
        tn.Sequential(tn.Linear(3, 18), tn.Unflatten(1, (2, 3, 3)), tn.ConvTranspose2d(2, 2, 2))
    )
    port, x = built(kl.Dense(18), kl.Reshape((3, 3, 2)), kl.Conv2DTranspose(2, 2)), normal(2, 3)
    with pytest.warns(AmpWarning, match="reshaped to a feature map"):
        copy_weights(original, port)
    copy_weights(original, port, example=(x,))
    assert_same(original, tf.transpose(port(x), (0, 3, 1, 2)), x)


def test_an_example_goes_to_a_keras_model_of_several_inputs_and_into_half_weights():
    class Two(tn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = tn.Linear(3, 3), tn.Linear(3, 3)

        def forward(self, x, y):
            return self.right(x) * self.left(y)

    inputs, original, x, y = (
        [keras.Input((3,), name=name) for name in "xy"],
        Two(),
        normal(2, 3),
        normal(2, 3),
    )
    port = keras.Model(inputs, kl.Dense(3)(inputs[1]) * kl.Dense(3)(inputs[0]))
    for example in ((x, y), {"x": x, "y": y}):
        copy_weights(scrambled(original), port, example=example)
        assert_same(original, port([x, y]), x, y)
    half = Two().bfloat16()
    copy_weights(port, half, example=(x, y))
    assert half.left.weight.equal(original.left.weight.bfloat16())


def test_a_norm_over_equal_sizes_into_channels_last():
    original = scrambled(tn.Sequential(tn.Conv2d(4, 4, 1), tn.LayerNorm((4, 4, 4))))
    port, x = (
        built(kl.Conv2D(4, 1), kl.LayerNormalization((1, 2, 3), epsilon=1e-5), shape=(4, 4, 4)),
        normal(2, 4, 4, 4),
    )
    copy_weights(original, port)
    assert_same(original, tf.transpose(port(np.moveaxis(x, 1, -1)), (0, 3, 1, 2)), x)
    with pytest.warns(AmpWarning, match="covers several axes"):
        copy_weights(original[1], built(kl.LayerNormalization((1, 2, 3), epsilon=1e-5), shape=(4, 4, 4)))


def test_a_padding_row_that_paddle_would_ignore():
    original, port = tn.Embedding(4, 3, padding_idx=1), pn.Embedding(4, 3, padding_idx=1)
    copy_weights(original, port)
    with pytest.warns(AmpWarning, match="Row 1 of 'weight' is not zero"):
        copy_weights(scrambled(original), port)
    with pytest.raises(SettingError, match="zeros for its padding_idx in the target"):
        copy_weights(original, port, example=np.arange(4))


PARTS = ["query", "key", "value"]


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_mapping_splits_and_joins(interleaved):
    original, port, back, x = (
        Fused(interleaved),
        pn.MultiHeadAttention(8, 2),
        Fused(interleaved),
        normal(2, 3, 8),
    )
    how = ("interleaved", 2) if interleaved else ()
    copy_weights(original, port, {"qkv": (PARTS, *how), "out": "output"})
    assert_same(original, port(paddle.to_tensor(x)), x)
    copy_weights(port, back, {tuple(PARTS): ("qkv", *how), "output": "out"}, example=(x,))
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_mapping_transposes_and_reshapes():
    original, port, x = Fused(), BuiltIn(), normal(2, 3, 8)
    mapping = {"qkv.weight": ("inner.in_proj_weight", "transposed"), "qkv.bias": "inner.in_proj_bias"}
    copy_weights(original, port, mapping | {"out": ("inner.output", "transposed")})
    assert_same(original, port(torch.tensor(x)), x)
    patches, dense = scrambled(tn.Conv2d(2, 3, 2)), pn.Linear(8, 3)
    copy_weights(patches, dense, {"weight": ("weight", (1, 2, 3, 0), "reshaped"), "bias": "bias"})
    x = normal(5, 2, 2, 2)
    assert_same(patches, dense(paddle.to_tensor(x).flatten(1)).reshape([5, 3, 1, 1]), x)


def compared(tmp_path, x, original, port, policy, port_x=None, lr=0.1):
    for name, model, rate in (("a", original, 0.1), ("b", port, lr)):
        amp = MixedPrecision(model, optim.SGD(rate), policy)
        with record(amp, tmp_path / name):
            for _ in range(2):
                if isinstance(model, keras.Layer):
                    amp.step(lambda model=model: tf.reduce_mean(model(port_x, training=True) ** 2))
                else:
                    tensor = (torch.tensor if isinstance(model, tn.Module) else paddle.to_tensor)(x)
                    amp.step(lambda model=model, tensor=tensor: (model(tensor) ** 2).mean())
        amp.export()
    return verdict_lines(compare_files(str(tmp_path / "a"), str(tmp_path / "b")))[0]


@pytest.mark.parametrize("arithmetic", ["exact", "native"])
def test_compare_needs_no_pairs_after_a_copy_with_a_mapping(tmp_path, arithmetic):
    policy, x = Policy("bfloat16", level="O2", arithmetic=arithmetic), normal(2, 3, 8)
    for original, mapping in [
        (Attention("a", "b", "c", "d"), {"a": "key", "b": "value", "c": "query", "d": "output"}),
        (Fused(), {"qkv": PARTS, "out": "output"}),
    ]:
        port = pn.MultiHeadAttention(8, 2)
        copy_weights(original, port, mapping)
        result = compared(tmp_path, x, original, port, policy, lr=0.1)
        assert result.startswith("Match")


def test_compare_allows_for_a_feature_map_that_is_built_in_another_layout(tmp_path):
    original = tn.Sequential(tn.Linear(3, 18), tn.Unflatten(1, (2, 3, 3)), tn.Conv2d(2, 2, 2))
    port, x = built(kl.Dense(18), kl.Reshape((3, 3, 2)), kl.Conv2D(2, 2)), normal(2, 3)
    copy_weights(original, port, example=(x,))
    policy = Policy("bfloat16", level="O2", arithmetic="exact")
    assert compared(tmp_path, x, original, port, policy, x).startswith("Match")


def test_compare_tells_fresh_norms_apart_and_leads_with_the_learning_rate(tmp_path):
    policy, x = Policy("bfloat16", level="O2", arithmetic="exact"), normal(2, 4, 4, 4)
    for lr, first_line in [
        (0.1, "Match: 2 steps"),
        (0.2, "Likely cause: the learning rate is 0.1 in A and 0.2 in B."),
    ]:
        original, port = Residual(), keras_residual()
        copy_weights(original, port, example=(x,))
        result = compared(tmp_path, x, original, port, policy, np.moveaxis(x, 1, -1), lr)
        assert result.startswith(first_line)
