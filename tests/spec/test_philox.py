"""Philox4x32-10 against the known answers that come with Random123."""

import numpy as np
import pytest

from ampbridge.backend import IntegerOps, host_words, philox

OPS = IntegerOps(np.int64, np.right_shift, lambda words: np.stack(words, axis=1).ravel())
ONES = 2**32 - 1


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ((ONES,) * 4, (ONES, ONES), (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
            (0xA4093822, 0x299F31D0),
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_the_known_answers(counter, key, words):
    block, *rest = map(np.int64, counter)
    assert tuple(philox(OPS, [np.array([block]), *rest], key[0] + key[1] * 2**32)) == words


def test_a_sites_words_do_not_depend_on_how_many_are_taken():
    many = host_words(70_001, 7, 0, 1, 3)
    assert many[0] == 0xD9F1F81B
    assert many[:5].tolist() == host_words(5, 7, 0, 1, 3).tolist()
    assert many[40_000:40_004].tolist() == philox(OPS, [np.array([10_000]), *np.array([0, 1, 3])], 7).tolist()
