"""When two names of layers or tensors count as the same."""

import re
from collections.abc import Iterable

from ampbridge.backend import Piece, word_table
from ampbridge.layouts.pairs import grouped

_ROLES = word_table(weight="kernel gamma scale w", bias="beta b")
_PROJECTIONS = word_table(
    query="q q_proj q_lin wq to_q query_dense",
    key="k k_proj k_lin wk to_k key_dense",
    value="v v_proj v_lin wv to_v value_dense",
    output="o o_proj out_proj out_lin to_out output_dense",
)
_MADE_UP = re.compile(
    r"((einsum\.)?dense|(\w+\.)?conv\dd(\.transpose)?|\w+\.normalization|embedding)(\.\d+)?"
)


def plain(name: str) -> str:
    return re.sub(r"[._/]+", ".", name.lower()).strip(".")


def role(piece: Piece) -> str:
    word = plain(piece.role)
    return _ROLES.get(word, word)


def full_name(piece: Piece) -> str:
    return plain(f"{piece.layer}.{role(piece)}")


def leaf(layer: str) -> str:
    """The last part of a layer's name, with the usual names of attention's projections made alike."""
    word = layer.rpartition(".")[2].lower().strip("_")
    return _PROJECTIONS.get(word, plain(word))


def usual(layer: str) -> str:
    return plain(f"{layer.rpartition('.')[0]}.{leaf(layer)}")


def numbered_leaf(layer: str) -> str:
    """The leaf with the numbers of the blocks around it, which are alike in `h.3.attn.q` and `layers.3.query`."""
    return " ".join([leaf(layer), *re.findall(r"\d+", layer.rpartition(".")[0])])


def is_index(layer: str) -> bool:
    """Whether the name ends in a place in a list or in one that Keras made up, which say nothing of another model."""
    return leaf(layer).isdigit() or bool(_MADE_UP.fullmatch(leaf(layer)))


def agreeing(ours: Iterable[str], theirs: Iterable[str]) -> set[str]:
    """The names on both sides that can be trusted.

    A number is trusted only if its whole series agrees: layer 2 of torch's Sequential, which counts the
    activations, is not layer 2 of Keras's.
    """
    left, right = (grouped(names, lambda name: re.sub(r"\d+", "#", name)) for names in (ours, theirs))
    return {name for stem, names in left.items() if set(names) == set(right.get(stem, ())) for name in names}
