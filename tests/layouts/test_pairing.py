"""Pairing is a pure function of two lists of pieces."""

import json

import numpy as np
import pytest

from ampbridge import SettingError
from ampbridge.backend import Piece
from ampbridge.backend.layout import pieces_from_json, pieces_to_json
from ampbridge.layouts.differences import differences
from ampbridge.layouts.pairing import pair_pieces


def linear(name, inputs=4, outputs=4, out_first=False, bias=True, **settings):
    view, axes = ((outputs, inputs), (1, 0)) if out_first else ((inputs, outputs), None)
    weight = Piece(name, "linear", "weight", f"{name}.weight", view, axes, settings=settings)
    return [weight, Piece(name, "linear", "bias", f"{name}.bias", (outputs,))][: 1 + bias]


def stack(*names, **keywords):
    return [piece for name in names for piece in linear(name, **keywords)]


def bare(name, *shape):
    layer, _, role = name.rpartition(".")
    return [Piece(layer, "other", role, name, shape)]


def layers(pairing):
    return {pair.source.layer: pair.target.layer for pair in pairing.pairs}


def left(pairing):
    return [[piece.name for piece in side] for side in (pairing.unpaired_source, pairing.unpaired_target)]


def test_names_outrank_order():
    pairing = pair_pieces(stack("a", "b", "x"), stack("y", "b", "a"))
    assert layers(pairing) == {"a": "a", "b": "b", "x": "y"}
    assert [pair.by for pair in pairing.pairs[::2]] == ["name", "name", "order"]
    assert pairing.complete


@pytest.mark.parametrize(
    ("ours", "theirs"), [(["0", "2", "4"], ["0", "1", "2"]), (["fc1", "fc2", "fc3"], ["fc0", "fc1", "fc2"])]
)
def test_a_number_is_no_name_unless_its_series_agrees(ours, theirs):
    assert layers(pair_pieces(stack(*ours), stack(*theirs))) == dict(zip(ours, theirs, strict=True))


def test_order_is_not_used_where_one_side_has_a_layer_more():
    pairing = pair_pieces(stack("a", "b", bias=False), stack("x", "y", "z", bias=False))
    assert left(pairing) == [["a.weight", "b.weight"], ["x.weight", "y.weight", "z.weight"]]
    assert left(pair_pieces(stack("fc1", "fc2"), stack("fc1", "fc2", "fc3"))) == [
        [],
        ["fc3.weight", "fc3.bias"],
    ]


def test_layers_of_one_name_and_other_shapes_meet_no_third():
    ours, theirs = linear("a", 4, 5) + linear("b", 4, 6), linear("a", 4, 6) + linear("c", 4, 5)
    assert not pair_pieces(ours, theirs).pairs


def test_a_missing_bias_is_all_that_is_listed():
    assert left(pair_pieces(linear("a"), linear("b", bias=False))) == [["a.bias"], []]


def test_a_shape_never_decides_a_layout():
    assert not pair_pieces(linear("a", bias=False), bare("a.weight", 4, 4)).pairs
    assert not pair_pieces(bare("p", 4, 4), bare("q", 4, 4)).pairs
    assert not pair_pieces(bare("p", 3, 4), bare("p", 4, 3)).pairs
    assert pair_pieces(bare("p", 3, 4) + bare("s", 4, 4), bare("s", 4, 4) + bare("q", 3, 4)).complete


def test_bare_vectors_pair_by_role_before_order():
    pairing = pair_pieces(bare("n.gamma", 4) + bare("n.beta", 4), bare("m.bias", 1, 4) + bare("m.weight", 4))
    assert {p.source.role: p.target.role for p in pairing.pairs} == {"gamma": "weight", "beta": "bias"}


def test_a_tied_layer_needs_no_partner():
    table = [Piece("words", "embedding", "weight", "words.weight", (4, 4))]
    decoder = [Piece("decoder", "linear", "weight", "words.weight", (4, 4), (1, 0)), linear("decoder")[1]]
    assert pair_pieces(table + linear("a") + decoder, table + linear("b") + bare("offset", 4)).complete


@pytest.mark.parametrize("transposed", [False, True])
def test_a_mapped_bare_matrix_counts_as_stored(transposed):
    ours, theirs = linear("fc", out_first=True), bare("own.kernel", 4, 4) + bare("own.bias", 4)
    pairing = pair_pieces(ours, theirs, {"fc": ("own", "transposed") if transposed else "own"})
    stored = np.arange(16).reshape(4, 4)
    assert pairing.complete
    np.testing.assert_array_equal(pairing.pairs[0].source.view_of(stored), stored.T if transposed else stored)


def test_a_mapping_outranks_names_and_takes_whole_blocks():
    assert layers(pair_pieces(stack("a", "b"), stack("a", "b"), {"a": "b"})) == {"a": "b", "b": "a"}
    pairing = pair_pieces(stack("p.0", "p.1", "q.0", "q.1"), stack("x.a", "x.b", "y.a", "y.b"), {"p": "y"})
    assert layers(pairing) == {"p.0": "y.a", "p.1": "y.b", "q.0": "x.a", "q.1": "x.b"}


def test_leaving_out():
    ours, theirs = linear("body") + linear("head", 4, 2), linear("body") + linear("head", 4, 3) + bare("t", 1)
    assert left(pair_pieces(ours, theirs, {"head": None})) == [[], ["t"]]
    assert pair_pieces(ours, theirs, {"head": None, None: ["t"]}).complete
    assert layers(pair_pieces(stack("0", "1"), stack("0"), {"0": None})) == {"1": "0"}
    assert len(pair_pieces(linear("a"), linear("b"), {"a": "b", "a.bias": None, "b.bias": None}).pairs) == 1


@pytest.mark.parametrize(
    ("mapping", "cause"),
    [
        (["first"], "must be a dict"),
        ({"frist": "x"}, "source has no such.*Did you mean 'first'"),
        ({"first": "q"}, "target has no such"),
        ({"nowhere": None}, "no such"),
        ({3: "x"}, "no such"),
        ({"first": ("x", "transposed", "flipped")}, "Give a name of the target"),
        ({"first": "x", "second": "x"}, "more than one source"),
        ({"first.weight": "y.weight"}, "shapes do not fit"),
    ],
)
def test_a_mapping_that_cannot_be_followed(mapping, cause):
    with pytest.raises(SettingError, match=cause):
        pair_pieces(stack("first", "second"), linear("x") + linear("y", 4, 5), mapping)


def test_settings_differ_once_for_all_layers_and_not_by_rounding():
    ours = stack("a", "b", epsilon=1e-5, momentum=1 - 0.9, only_here=1)
    theirs = stack("a", "c", epsilon=1e-3, momentum=0.1)
    assert differences(pair_pieces(ours, theirs)) == [
        "The setting epsilon differs at 'a', 'b' / 'c': 1e-05 in the source and 0.001 in the target."
    ]


@pytest.mark.parametrize(
    "damage",
    [{"view": [-1]}, {"axes": [0, 0]}, {"part": 1}, {"layer": 3}, {"settings": {"a": []}}, {"new": 1}],
)
def test_pieces_survive_json_and_damage_is_noticed(damage):
    pieces = linear("a", out_first=True, epsilon=0.1)
    entries = json.loads(json.dumps(pieces_to_json(pieces)))
    assert pieces_from_json(entries) == pieces
    with pytest.raises(ValueError, match="malformed"):
        pieces_from_json([entries[0] | damage])
