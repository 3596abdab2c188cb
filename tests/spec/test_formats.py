import numpy as np
import pytest

from ampbridge import Policy
from ampbridge.backend import FORMATS, HALF_TYPES, round_array

# The bits of the significand, with the hidden one, and the largest exponent, from each format's definition.
DEFINITIONS = {"float16": (11, 15), "bfloat16": (8, 127), "float32": (24, 127)}


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_follows_the_formats_definition(name):
    (digits, exponent), row = DEFINITIONS[name], FORMATS[name]
    assert row.largest == (2 - 2.0 ** (1 - digits)) * 2.0**exponent
    assert row.smallest_normal == 2.0 ** (1 - exponent)
    assert row.unit_roundoff == 2.0**-digits
    assert {Policy(alias).dtype for alias in row.aliases} == {name}


@pytest.mark.parametrize("name", HALF_TYPES)
def test_rounding_overflows_from_the_threshold_on(name):
    threshold = np.float32(FORMATS[name].overflow_threshold)
    around = np.array([np.nextafter(threshold, np.float32(0)), threshold])
    assert round_array(around, name).tolist() == [FORMATS[name].largest, np.inf]


def test_only_a_narrow_format_gets_loss_scaling_by_default():
    assert [name for name in FORMATS if Policy(name).scale_rule.kind == "dynamic"] == ["float16"]
