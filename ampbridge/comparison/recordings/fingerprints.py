"""Summarises a tensor in a few numbers, which tell whether two are equal and roughly how far apart they are.

The sketch is a fixed random projection. It is linear, so the distance between two sketches estimates the
distance between their tensors, typically within a fifth. All constants here are part of the file format.
"""

import functools
import hashlib

import numpy as np

from ampbridge.backend import Array

_WIDTH = 16
_SAMPLES = 4
_BLOCK = 1024
_CHUNK = 256 * _BLOCK

FINGERPRINT = np.dtype(
    [
        ("digest", "<u8"),
        ("unordered_digest", "<u8"),  # It stays the same if the elements are permuted.
        ("norm", "<f8"),
        ("peak", "<f4"),
        ("samples", "<f4", _SAMPLES),
        ("sketch", "<f8", _WIDTH),
    ]
)


def _mixed(words: Array) -> Array:
    """Hash with SplitMix64, since NumPy's generators do not promise the same stream in every release."""
    words = words.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ (words >> np.uint64(31)))


@functools.lru_cache(maxsize=64)
def _noise(first_row: int, rows: int) -> Array:
    """Return rows of an endless table of numbers with mean 0 and variance 1."""
    words = _mixed(np.arange(first_row * _WIDTH, (first_row + rows) * _WIDTH))
    uniform = (words >> np.uint64(11)) * 2.0**-53
    return np.asarray((uniform - 0.5) * np.sqrt(12)).reshape(rows, _WIDTH)


def sample_indices(size: int) -> list[int]:
    """Return the flat indices of the `samples` that a fingerprint keeps of a tensor with `size` elements."""
    return [min(1, size - 1), size // 3, 2 * size // 3, size - 1]


def fingerprint(tensor: Array) -> Array:
    """Summarise a tensor's values as float32. Zeros of either sign count as equal, and so do all NaNs.

    Args:
        tensor: An array of any shape and floating-point type.

    Returns:
        A scalar of the structured type `FINGERPRINT`.
    """
    flat, made = np.ravel(tensor), np.zeros((), FINGERPRINT)
    digest, unordered, squares = hashlib.sha256(), 0, 0.0
    with np.errstate(all="ignore"):
        for start in range(0, flat.size, _CHUNK):
            values = flat[start : start + _CHUNK].astype("<f4") + np.float32(0)
            values[np.isnan(values)] = np.nan
            digest.update(values.tobytes())
            unordered += int(_mixed(values.view("<u4")).sum())
            wide = np.zeros(-(-values.size // _BLOCK) * _BLOCK)
            wide[: values.size] = values
            squares += float(wide @ wide)
            blocks = wide.reshape(-1, _BLOCK) @ _noise(0, _BLOCK)
            made["sketch"] += (blocks * np.sign(_noise(_BLOCK + start // _BLOCK, len(blocks)))).sum(axis=0)
            made["peak"] = np.maximum(made["peak"], np.abs(values).max())
        if flat.size:
            made["samples"] = flat[sample_indices(flat.size)]
    made["digest"] = int.from_bytes(digest.digest()[:8], "little")
    made["unordered_digest"], made["norm"] = unordered % 2**64, np.sqrt(squares)
    return made


def pooled(parts: Array) -> Array:
    """Summarise several tensors as one whose elements are in no known order.

    Args:
        parts: Their fingerprints.

    Returns:
        A fingerprint without samples or a sketch. Its distance from another is that of their norms.
    """
    made = np.zeros((), FINGERPRINT)
    made["digest"] = made["unordered_digest"] = parts["unordered_digest"].sum()
    made["norm"], made["peak"] = np.linalg.norm(parts["norm"]), parts["peak"].max()
    return made


def distances(a: Array, b: Array) -> Array:
    """Estimate the Euclidean distances between pairs of tensors.

    Args:
        a: The fingerprints of some tensors.
        b: Those of their partners.

    Returns:
        For each pair, 0 only if the tensors are equal, and infinity if they differ and one is not finite.
    """
    estimate = np.sqrt(np.mean((a["sketch"] - b["sketch"]) ** 2, axis=-1))
    estimate = np.maximum(estimate, np.maximum(np.abs(a["norm"] - b["norm"]), 2.0**-149))
    return np.where(a["digest"] == b["digest"], 0.0, np.where(np.isfinite(estimate), estimate, np.inf))


def larger_norms(a: Array, b: Array) -> Array:
    """Return the larger norm of each pair of fingerprints, or 0 where it is not finite."""
    return np.asarray(np.nan_to_num(np.fmax(a["norm"], b["norm"]), posinf=0))


def common_factor(a: Array, b: Array) -> float | None:
    """Check whether some tensors are all the same multiple of others.

    Args:
        a: The sketches of some tensors.
        b: Those of their partners.

    Returns:
        The factor that takes `a` to `b`, or None if there is none or it is about 1.
    """
    x, y = np.ravel(a), np.ravel(b)
    factor = float(x @ y / (x @ x))
    rest = np.linalg.norm(y - factor * x)
    alike = rest <= 0.02 * min(abs(factor), abs(factor - 1)) * np.linalg.norm(x)
    return factor if alike and abs(factor - 1) > 1e-3 else None
