import numpy as np
import pytest

from ampbridge.diagnosis.summaries import joined, summarise


@pytest.mark.parametrize("size", [1, 63, 64, 1000, 2**16 + 1, 2**18])
@pytest.mark.parametrize("error", ["noise", "offset", "one element", "periodic"])
def test_the_distance_of_summaries_is_near_that_of_their_tensors(size, error):
    rng = np.random.default_rng(size)
    true = rng.normal(1, 1, size).astype(np.float32)
    change = {
        "noise": rng.normal(0, 0.01, size),
        "offset": np.full(size, 0.01),
        "one element": np.arange(size) == size // 2,
        "periodic": np.arange(size) % 64 == 0,
    }[error]
    seen = (true + change).astype(np.float32)
    expected = np.linalg.norm(seen - true) / np.linalg.norm(true)
    assert summarise(seen * 8, 8).distance_from(summarise(true, 1)) == pytest.approx(expected, rel=0.35)


def test_a_summary_counts_what_is_not_finite_and_measures_the_rest():
    found = summarise(np.array([[np.nan, np.inf, -np.inf, -np.inf], [0, 3, -4, -1e9]], np.float32))
    assert (found.nans, found.infinities, found.negative_infinities, found.zeros) == (1, 1, 2, 1)
    assert (found.low, found.peak, found.norm, found.is_masked) == (3, 4, 5, True)
    assert found.distance_from(found) is None


def test_a_large_negative_gradient_is_no_mask_and_an_empty_tensor_has_no_distance():
    assert summarise(np.array([-2e9]), 2).peak == 1e9
    empty = summarise(np.zeros((0, 3)))
    assert (empty.peak, empty.is_finite, empty.distance_from(empty)) == (0, True, None)
    assert joined([empty, summarise(np.array([3.0])), summarise(np.array([4.0]))]).norm == 5
