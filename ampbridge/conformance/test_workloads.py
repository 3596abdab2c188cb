"""The backend's own models for `ampbridge verify`, against the NumPy reference."""

import pytest

from ampbridge.equivalence.runs import reference_run, train
from ampbridge.equivalence.verdicts import compare_runs
from ampbridge.equivalence.workloads import Case


@pytest.mark.parametrize("settings", [("float16", "O2", "exact"), ("bfloat16", "O1", "native")], ids="-".join)
def test_the_linear_workload_matches_the_reference(ampbridge_mode, settings):
    case = Case("linear", *settings, steps=4)
    run = train(*ampbridge_mode, case)
    assert [verdict.fault for verdict in compare_runs([run, reference_run(case)])] == [None] * 3
    if case.dtype == "float16":
        assert run.losses == pytest.approx([25.90, 25.39, 24.88, 24.37], abs=0.005)
