"""Which difference between two curves comes first. tests/porting/test_record.py compares whole recordings."""

import numpy as np
import pytest

from ampbridge.comparison.exact.curves import first_difference
from ampbridge.comparison.result import Curve


def curve(losses=(1, 1, 1), scales=(8, 8, 8), skipped=(0, 0, 0)):
    return Curve(
        "", np.arange(1, 4), np.array(losses, float), np.array(scales, float), np.array(skipped, bool)
    )


@pytest.mark.parametrize(
    ("other", "step", "what"),
    [
        (curve(losses=(1, 2, 2), scales=(8, 4, 4), skipped=(0, 1, 0)), 2, "the loss"),
        (curve(losses=(1, 1, 2), scales=(8, 4, 4), skipped=(0, 1, 0)), 2, "skipped"),
        (curve(losses=(1, 1, 2), scales=(8, 4, 4), skipped=(0, 0, 1)), 2, "the scale"),
        (curve(losses=(1, 1, np.nan)), 3, "the loss"),
    ],
)
def test_the_earliest_step_wins_and_within_it_the_earliest_stage(other, step, what):
    found = first_difference(curve(), other, np.zeros(3))
    assert (found.step, found.what, found.is_rounding) == (step, what, False)


def test_a_last_bit_is_a_difference_that_looks_like_rounding():
    assert first_difference(curve(), curve(losses=(1, 1 + 2**-23, 1)), np.zeros(3)).is_rounding


def test_nan_equals_nan():
    assert first_difference(curve(losses=(1, np.nan, 1)), curve(losses=(1, np.nan, 1)), np.zeros(3)) is None
