import pytest

from ampbridge import Policy, SettingError
from ampbridge.backend import Classifier, LayerRecord, ParameterRecord, is_norm

O2 = Policy("float16", level="O2")
NO_MASTERS = Policy("float16", level="O2", master_weights=False)


def layer(*paths, kind="Linear", aliases=()):
    return LayerRecord(paths, type(kind, (), {}), aliases)


def plan(policy, half_storage, dtype="float32", *, name="fc.weight", kind="Linear", trainable=True):
    holder = layer("fc", kind=kind)
    return Classifier([holder], policy, half_storage).plan(ParameterRecord(name, holder, dtype, trainable))


@pytest.mark.parametrize(
    "name", ["LayerNorm", "LayerNorm2D", "BatchNorm1d", "BatchNormalization", "LlamaRMSNorm", "GroupNorm"]
)
def test_norm_layers_and_their_subclasses_keep_float32_weights(name):
    assert is_norm(type("Mine", (type(name, (), {}),), {}))
    found = plan(O2, "kept", kind=name)
    assert (found.half, found.norm_or_bias) == (False, True)


@pytest.mark.parametrize("name", ["SpectralNorm", "WeightNorm", "ConvNormActivation", "Normalize", "Linear"])
def test_other_layers_are_rounded(name):
    found = plan(O2, "kept", kind=name)
    assert (found.half, found.norm_or_bias) == (True, False)


def test_a_bias_is_known_by_the_last_part_of_its_name():
    names = ["fc.bias", "fc.in_proj_bias", "fc.bias_hh_l0", "bias_net.weight"]
    assert [plan(O2, "kept", name=name).norm_or_bias for name in names] == [True, True, True, False]


@pytest.mark.parametrize(
    ("policy", "half_storage", "given", "trainable", "stored", "needs_master"),
    [
        (O2, "preferred", "float32", True, "float32", False),
        (O2, "preferred", "float16", True, "float16", True),
        (O2, "kept", "float16", True, "float16", True),
        (O2, "kept", "float16", False, "float16", False),
        (O2, "widened", "float16", True, "float32", False),
        (NO_MASTERS, "preferred", "float32", True, "float16", False),
        (NO_MASTERS, "preferred", "float32", False, "float32", False),
        (NO_MASTERS, "kept", "float32", True, "float32", False),
        (NO_MASTERS, "kept", "float16", True, "float16", False),
    ],
)
def test_how_a_parameter_is_stored(policy, half_storage, given, trainable, stored, needs_master):
    found = plan(policy, half_storage, given, trainable=trainable)
    assert (found.dtype, found.needs_master, found.half) == (stored, needs_master, True)


@pytest.mark.parametrize(
    ("policy", "half_storage", "given", "cure"),
    [
        (Policy("float16"), "kept", "float16", r"use Policy\('float16', level='O2'\), or convert"),
        (O2, "kept", "bfloat16", r"use Policy\('bfloat16', level='O2'\), or convert"),
        (O2, "kept", "float64", "convert"),
        (O2, "refused", "float16", "convert"),
    ],
)
def test_a_type_that_the_policy_cannot_train_is_refused_with_its_cure(policy, half_storage, given, cure):
    with pytest.raises(SettingError, match=f"'fc.weight' is {given}.*: {cure}"):
        plan(policy, half_storage, given)


def test_the_innermost_listed_layer_decides():
    layers = [
        layer("a"),
        layer("a.b"),
        layer("a.b.c"),
        layer("a.d"),
        layer("e", aliases=["head"]),
        layer("f"),
    ]
    policy = Policy("float16", level="O2", deny_layers=["a", "head"], allow_layers=["a.b"])
    classifier = Classifier(layers, policy, "kept")
    assert [classifier.verdict(x) for x in layers] == ["deny", "allow", "allow", "deny", "deny", None]
    halved = [classifier.plan(ParameterRecord("w", x, "float32", True)).half for x in layers]
    assert halved == [False, True, True, False, False, True]


@pytest.mark.parametrize(
    ("denied", "verdict"), [("a.x", "deny"), ("b.x", "deny"), ("b", "deny"), ("a", None)]
)
def test_a_shared_layer_is_listed_by_any_name_and_otherwise_follows_its_last_place(denied, verdict):
    shared = layer("a.x", "b.x")
    classifier = Classifier([layer("a"), shared, layer("b")], Policy("float16", deny_layers=denied), "kept")
    assert classifier.verdict(shared) == verdict


def test_a_pattern_that_matches_no_layer_is_refused():
    with pytest.raises(SettingError, match="deny_layers names 'haed'.*Did you mean 'head'"):
        Classifier([layer("head")], Policy("float16", deny_layers="haed"), "kept")
