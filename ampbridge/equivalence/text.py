"""Makes BERT's batches from plain text: pairs of sentences in which some words are masked."""

import collections
import re
import unicodedata
from importlib import resources

import numpy as np

from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Array

PAD, UNKNOWN, START, SEPARATOR, MASK = range(5)
VOCABULARY = 256
LENGTH = 24

# Chinese and Japanese are written without spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")
_MOST_WORDS = (LENGTH - 3) // 2
"""Two sentences of this length fit in a sequence, with its three special tokens."""


def tokenize(text: str | None) -> list[list[int]]:
    """Split a text into sentences of token ids, with a vocabulary of its most common words.

    Args:
        text: The text, or None for the bundled one, which is the opening of Newton's Opticks.

    Returns:
        The sentences. A long one is cut into several, so that any two fit in one sequence.

    Raises:
        SettingError: The text has fewer than three sentences.
    """
    if text is None:
        text = resources.files("ampbridge.equivalence").joinpath("data/opticks.txt").read_text("utf-8")
    pieces = []
    # Normalising takes quadratic time over a run of accents, and no language has thirty in a row.
    text = re.sub(r"([^\w\s.!?;\u3002]{30})[^\w\s.!?;\u3002]+", r"\1", text)
    for sentence in re.split(r"[.!?;\u3002]", unicodedata.normalize("NFC", text).lower()):
        words = _WORD.findall(sentence)
        pieces += [words[start : start + _MOST_WORDS] for start in range(0, len(words), _MOST_WORDS)]
    if len(pieces) < 3:
        raise SettingError(f"The text has {len(pieces)} sentence(s), and bert needs 3 or more to pair them.")
    counts = collections.Counter(word for piece in pieces for word in piece)
    number = {word: MASK + 1 + i for i, (word, _) in enumerate(counts.most_common(VOCABULARY - MASK - 1))}
    return [[number.get(word, UNKNOWN) for word in piece] for piece in pieces]


def batch(sentences: list[list[int]], size: int, rng: np.random.Generator) -> tuple[Array, ...]:
    """Draw a batch for masked-word and next-sentence prediction.

    Args:
        sentences: The result of `tokenize`.
        size: The number of sequences.
        rng: The generator to draw from.

    Returns:
        The token ids, the segment ids, the attention mask, the labels, which tokens are masked, and whether the
        second sentence follows the first.
    """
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
