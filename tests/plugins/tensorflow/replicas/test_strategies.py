"""MirroredStrategy on two logical CPUs, and MultiWorkerMirroredStrategy on two real processes."""

import json
import runpy
import sys
from pathlib import Path

import pytest

import replica_scenarios as shared
from ampbridge import Policy
from ampbridge.conformance.harness import Harness
from ampbridge_tensorflow.testing.kit import TensorFlowKit

WORKER = Path(__file__).with_name("strategy_worker.py")
SCENARIOS = runpy.run_path(str(WORKER))["SCENARIOS"]
HARNESS = Harness(TensorFlowKit("eager"))
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TF_NUM_INTRAOP_THREADS": "1"}


def two_workers(*arguments, cwd):
    launcher = [sys.executable, WORKER.with_name("two_workers.py"), shared.free_port(), shared.free_port()]
    return shared.launch(*launcher, sys.executable, *arguments, cwd=cwd, env=ON_CPU)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strategies")
    shared.alone(HARNESS, folder)
    return folder


@pytest.fixture(scope="module")
def workers(folder):
    return two_workers(WORKER, "workers", folder, cwd=folder)[1]


@pytest.fixture(scope="module")
def mirrored(folder):
    own = folder / "mirrored"
    own.mkdir()
    for name in ("alone.json", "from_one"):
        (own / name).write_bytes((folder / name).read_bytes())
    output = shared.launch(sys.executable, WORKER, "mirrored", own, cwd=own, env=ON_CPU)[1]
    assert (own / "rank0.json").exists(), output
    return json.loads((own / "rank0.json").read_text())


@pytest.mark.long
@pytest.mark.parametrize("name", SCENARIOS["workers"])
def test_two_workers(workers, folder, name):
    shared.assert_passed(name, folder, workers)


def test_two_devices(mirrored):
    for name in SCENARIOS["mirrored"]:
        found = mirrored.get(name, {})
        assert "found" in found, f"{name}: {found.get('failure', 'it did not run')}"


@pytest.mark.long
def test_one_process_resumes_what_two_saved(workers, folder):
    shared.resumes_alone(HARNESS, folder)


@pytest.mark.long
def test_the_checkpoint_from_before_a_death_is_whole(workers, folder):
    run = HARNESS.dictated(Policy("float16", loss_scale=8))
    run.amp.load(folder / "last")
    assert run["w"] == pytest.approx(0.9)
