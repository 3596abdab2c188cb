"""BERT's batches from plain text: pairs of sentences, with some words masked."""

import codecs
import collections
import re
from importlib import resources
from pathlib import Path

import numpy as np

from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Array

PAD, UNKNOWN, START, SEPARATOR, MASK = range(5)
VOCABULARY = 256
LENGTH = 24
SIZE_LIMIT = 2**22
"""How many bytes of a user's file are read."""

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_SIDE = (LENGTH - 3) // 2


def read_text(path: str | None) -> str:
    """The start of a user's file, or the text that ships with the package."""
    if path is None:
        return resources.files("ampbridge.equivalence").joinpath("data/opticks.txt").read_text("utf-8")
    try:
        with Path(path).open("rb") as file:
            data = file.read(SIZE_LIMIT)
    except OSError as error:
        raise SettingError(f"Cannot read the text {path}: {error.strerror}.") from error
    if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data:
        raise SettingError(f"{path} is not plain text. Pass a text file saved as UTF-8.")
    try:
        return codecs.getincrementaldecoder("utf-8-sig")().decode(data)
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def sentences_of(text: str) -> list[list[int]]:
    """Sentences as word numbers. A long one is cut into pieces, so that any two fit in one sequence."""
    pieces = []
    for sentence in re.split(r"[.!?;\u3002]", text.lower()):
        words = _WORD.findall(sentence)
        pieces += [words[start : start + _SIDE] for start in range(0, len(words), _SIDE)]
    if len(pieces) < 3:
        raise SettingError(
            f"The text has {len(pieces)} sentence(s); next-sentence prediction needs 3 or more."
        )
    counts = collections.Counter(word for piece in pieces for word in piece)
    number = {word: MASK + 1 + i for i, (word, _) in enumerate(counts.most_common(VOCABULARY - MASK - 1))}
    return [[number.get(word, UNKNOWN) for word in piece] for piece in pieces]


def batch(sentences: list[list[int]], size: int, rng: np.random.Generator) -> tuple[Array, ...]:
    """Tokens, segments, which tokens are present, labels, which are masked, and whether B follows A."""
    labels, segments = np.full((size, LENGTH), PAD, np.int64), np.zeros((size, LENGTH), np.int64)
    masked, follows = np.zeros((size, LENGTH), np.float32), rng.integers(0, 2, size, np.int64)
    for row in range(size):
        first = int(rng.integers(len(sentences) - 1))
        other = (first + 2 + int(rng.integers(len(sentences) - 2))) % len(sentences)
        a, b = sentences[first], sentences[first + 1 if follows[row] else other]
        sequence = [START, *a, SEPARATOR, *b, SEPARATOR]
        labels[row, : len(sequence)] = sequence
        segments[row, len(a) + 2 : len(sequence)] = 1
        words = [place for place, token in enumerate(sequence) if token not in (START, SEPARATOR)]
        masked[row, rng.choice(words, max(1, round(0.15 * len(words))), replace=False)] = 1
    tokens = np.where(masked > 0, MASK, labels)
    return tokens, segments, (labels != PAD).astype(np.float32), labels, masked, follows
