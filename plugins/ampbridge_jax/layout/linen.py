"""Dicts of parameters that are named as Flax names them. They show no class and no setting, only names and shapes."""

import re
from collections.abc import Mapping
from typing import Any

from ampbridge.backend import join_names
from ampbridge_jax.layout.sheet import GATES, Sheet, below

_CELLS = {
    "lstm": (("ii", "hi"), ("if", "hf"), ("ig", "hg"), ("io", "ho")),
    "gru": (("ir", "hr"), ("iz", "hz"), ("in", "hn")),
    "rnn": (("i", "h"),),
}
_PROJECTIONS = ("query", "key", "value", "out")
_NORM_WORDS = {"batch_norm": r"batch|(^|_)bn", "rms_norm": "rms", "group_norm": r"group|instance|(^|_)gn"}


def describe(sheet: Sheet, name: str, node: Mapping[Any, Any], prefix: str) -> None:
    """`prefix` is the name of the model that the dict is a part of."""
    word, keys = name.rpartition(".")[2].lower(), {key for key in node if node[key] is not None}
    kernel, bias, scale = below(name, "kernel", "bias", "scale")
    cell = next((kind for kind, gates in _CELLS.items() if keys == {key for g in gates for key in g}), None)
    if cell is not None:
        _cell(sheet, name, cell)
    elif all(len(sheet.shape(join_names(name, leaf, "kernel"))) == 3 for leaf in _PROJECTIONS):
        heads = sheet.shape(join_names(name, "query", "kernel"))[1]
        for leaf in _PROJECTIONS:
            path, called = below(name, leaf, leaf.replace("out", "output"))
            own_kernel, own_bias = below(path, "kernel", "bias")
            sheet.general(path, own_kernel, own_bias, 1 + (leaf == "out"), called=called, heads=heads)
    elif kernel in sheet.shapes and keys <= {"kernel", "bias"}:
        _projection(sheet, name, word, kernel, bias)
    elif keys == {"embedding"}:
        sheet.embedding(name, join_names(name, "embedding"))
    elif keys == {"negative_slope"}:
        sheet.slope(name, join_names(name, "negative_slope"))
    elif len(sheet.shape(scale)) == 1 and keys <= {"scale", "bias"}:
        statistics = _statistics(sheet, name, prefix)
        named = (kind for kind, words in _NORM_WORDS.items() if re.search(words, word))
        usual = "layer_norm" if "bias" in keys or re.search(r"layer_?norm|(^|_)ln", word) else "rms_norm"
        kind = "batch_norm" if statistics else next(named, usual)
        sheet.norm(
            name, kind, [scale, bias, *statistics], -1 if kind in ("batch_norm", "group_norm") else None
        )


def _cell(sheet: Sheet, name: str, kind: str) -> None:
    layer = re.sub(r"(^|\.)cell$", "", name)
    for gate, leaves in zip(GATES[kind], _CELLS[kind], strict=True):
        inputs, hidden = (below(path, "kernel", "bias") for path in below(name, *leaves))
        if len(sheet.shape(inputs[0])) == 2:
            sheet.gate(layer, kind, gate, inputs, hidden, {})
        sheet.inner.update(below(name, *leaves))


def _projection(sheet: Sheet, name: str, word: str, kernel: str, bias: str) -> None:
    shape, features = sheet.shape(kernel), sheet.shape(bias)
    rank, is_dense = len(shape) - 2, bool(re.search("dense|einsum", word))
    if rank == 0:
        sheet.linear(name, kernel, bias)
    elif rank < 0:
        return
    elif word.startswith("densegeneral") and features and shape[-len(features) :] == features:
        sheet.general(name, kernel, bias, len(shape) - len(features))
    elif not is_dense and len(features) <= 1 and (rank > 1 or "conv" in word):
        transposed = bool(re.search("transpose|deconv", word))
        if transposed and (not features or shape[-1] == shape[-2]):  # Nothing tells `transpose_kernel`.
            return
        ones, flipped = [1] * rank, transposed and features == shape[-1:]
        settings: dict[str, Any] = {"stride": ones, "dilation": ones, "padding": "valid", "groups": 1}
        sheet.flax_convolution(name, kernel, bias, transposed=transposed, flipped=flipped, **settings)
        sheet.unknown_settings.add(name)


def _statistics(sheet: Sheet, name: str, prefix: str) -> list[str]:
    path = re.sub(r"^params(\.|$)", "", name.removeprefix(prefix).lstrip("."))
    places = (join_names(prefix, "model_state", collection, path) for collection in ("", "batch_stats"))
    return next(
        (below(place, "mean", "var") for place in places if join_names(place, "mean") in sheet.shapes), []
    )
