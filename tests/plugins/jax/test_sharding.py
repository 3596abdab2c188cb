"""Data and model parallelism on a mesh of two CPU devices. sharding_worker.py trains each case."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import python

QUICK = ["jit both auto O2 window", "functional data explicit optax shard_map", "jit data explicit mx"]
LONG = [
    "jit data auto",
    "jit data auto in_half",
    "jit data explicit bfloat16 O2 nnx.Optimizer",
    "jit model auto optax shard_map",
    "jit model auto resharded",
    "jit model explicit set_mesh O2 window",
    "jit both auto exact O2 window seed",
    "jit data explicit exact bfloat16 shard_map",
    "eager model auto O2 window",
    "eager model explicit optax",
    "functional both auto O2 window optax",
    "functional model auto set_mesh bfloat16",
    "functional data auto shard_map O2",
    "functional model explicit jit_init O2 window optax",
    "functional model explicit exact O2 window seed",
    "functional data auto exact bfloat16 shard_map",
    "functional data explicit set_mesh tensorwise",
    "functional data explicit exact rowwise",
    "functional model explicit exact mx",
    "functional data explicit shard_map bfloat16 rowwise",
    "jit model explicit set_mesh rowwise",
    "jit both auto exact tensorwise",
    "eager data explicit exact tensorwise",
]
CASES = [*QUICK, *(pytest.param(case, marks=pytest.mark.long) for case in LONG)]
ARITHMETIC = {"bfloat16", "O2", "exact", "window", "seed", "shard_map", "optax", "nnx.Optimizer"}
ARITHMETIC |= {"tensorwise", "rowwise", "mx"}
HALVED = {"up.kernel": [8, 6], "up.bias": [6], "down.kernel": [6, 8]}


def on_one_device(case):
    return " ".join(["jit neither", *(word for word in case.split() if word in ARITHMETIC)])


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """One process serves all the cases that were selected."""
    items = [item for item in request.session.items if item.path == request.path]
    cases, folder = [item.callspec.params["case"] for item in items], tmp_path_factory.mktemp("sharding")
    wanted = dict.fromkeys([*cases, *map(on_one_device, cases)])
    done = python(Path(__file__).with_name("sharding_worker.py"), folder, *wanted, timeout=1200)
    assert done.returncode == 0, done.stderr
    found = json.loads((folder / "seen.json").read_text())

    def run(case):
        if isinstance(found[case], str):
            pytest.fail(found[case], pytrace=False)
        return found[case]

    return run


def weights(state):
    return {key: np.array(x) for key, x in state[0].items() if key.startswith(("weight/", "average/"))}


@pytest.mark.parametrize("case", CASES)
def test_an_overflow_on_one_device_skips_the_update_on_both(runs, case):
    seen = runs(case)
    assert seen["skipped"] == [[flag] * 2 for flag in (False, True, False, False, False)]
    assert seen["scales"] == [[scale] * 2 for scale in (256, 128, 128, 128, 128)]
    before, after = (state[0] for state in seen["states"][1:3])
    assert [key for key in before if before[key] != after[key] and np.ndim(before[key])] == []


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_one_device_does(runs, case):
    seen, alone = runs(case), runs(on_one_device(case))
    start, found, expected = (
        weights(s) for s in (alone["states"][0], seen["states"][-1], alone["states"][-1])
    )
    assert seen["states"][-1] == seen["states"][-2], (
        "The window after the load must repeat the one before it."
    )
    assert found.keys() == expected.keys()
    if "exact" in case:
        assert seen["losses"] == alone["losses"]
    # Only the order of the sums differs, which moves some values by a unit in the half type's last place.
    share = 0 if "exact" in case else 2**-5 if "bfloat16" in case else 2**-8
    moved = max(np.abs(expected[key] - start[key]).max() for key in expected if key.startswith("weight/"))
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, rtol=0, atol=share * moved, err_msg=key)


@pytest.mark.parametrize("case", CASES)
def test_all_that_belongs_to_a_weight_stays_sharded_as_it_is(runs, case):
    halved = HALVED if {"model", "both"} & set(case.split()) else {}
    for step, (values, parts) in enumerate(runs(case)["states"]):
        for key, shapes in parts.items():
            shape = next((own for name, own in halved.items() if name in key), list(np.shape(values[key])))
            assert shapes == [shape] * 2 or (
                step == 0 and shapes == [list(np.shape(values[key]))] == [shape]
            ), (step, key)


@pytest.mark.parametrize("case", [case for case in CASES if "eager" not in str(case)])
def test_the_step_is_compiled_once(runs, case):
    first, *later = runs(case)["compilations"]
    assert len([name for name in first if name in ("jit(_pure)", "jit(train)")]) == 1
    assert later == [[]] * 4


@pytest.mark.parametrize(
    "case", [c for c in CASES if not any(w in str(c) for w in ("eager", "exact", "model"))]
)
def test_gradients_are_summed_in_float32_unless_the_policy_says_otherwise(runs, case):
    """An activation has the batch's 4 x 5 values in it, and may be summed in half where a weight is split."""
    sums = [(dtype, shape) for dtype, shape in runs(case)["reductions"] if shape[:2] not in ([4, 5], [2, 5])]
    assert {dtype for dtype, shape in sums if sorted(shape) == [3, 8, 8]} == {
        "f16" if "in_half" in case else "f32"
    }
    halves = sorted(sorted(shape) for dtype, shape in sums if dtype in ("f16", "bf16"))
    assert halves == ([[3, 8, 8], [8, 12], [8, 12]] if "in_half" in case else [])
