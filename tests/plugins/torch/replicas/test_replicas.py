"""DDP and FSDP2 on two real processes, started by torchrun."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import replica_scenarios as shared
from ampbridge import Policy
from ampbridge.conformance.harness import Harness
from ampbridge_torch.devices import default_device
from ampbridge_torch.testing.kit import TorchKit
from support import ROOT

WORKER = Path(__file__).with_name("replica_worker.py")
REPLICA = runpy.run_path(str(WORKER))
SCENARIOS = {engine: REPLICA["scenarios_for"](engine) for engine in ("ddp", "fsdp")}
HARNESS = Harness(TorchKit("eager"))

pytestmark = pytest.mark.skipif(
    default_device().type != "cpu", reason="they use gloo; set CUDA_VISIBLE_DEVICES=''"
)


def torchrun(*arguments, cwd):
    address = ["--master-addr", "127.0.0.1", "--master-port", shared.free_port()]
    return shared.launch(
        sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *address, *arguments, cwd=cwd
    )


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    runs = {}
    for engine in SCENARIOS:
        folder = tmp_path_factory.mktemp(engine)
        shared.alone(HARNESS, folder)
        runs[engine] = folder, torchrun(WORKER, engine, folder, cwd=folder)[1]
    return runs


@pytest.mark.parametrize(
    ("engine", "name"), [(engine, name) for engine in SCENARIOS for name in SCENARIOS[engine]]
)
def test_scenario(played, engine, name):
    shared.assert_passed(name, *played[engine])


@pytest.mark.parametrize("engine", SCENARIOS)
def test_one_process_resumes_what_two_saved(played, engine):
    shared.resumes_alone(HARNESS, played[engine][0])


def test_the_checkpoint_from_before_a_death_is_whole(played):
    run = Harness(REPLICA["WrappingKit"](lambda model: model)).dictated(Policy("float16", loss_scale=8))
    run.amp.load(played["ddp"][0] / "last")
    assert run["w"] == pytest.approx(0.9)


@pytest.mark.long
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_the_example_learns(engine, tmp_path):
    if engine == "fsdp" and not REPLICA["FSDP_SERVES_CPUS"]:
        pytest.skip("this release of FSDP2 needs a GPU")
    status, output = torchrun(ROOT / "examples" / "replicas_torch.py", engine, cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"  loss (\S+)", output)]
    assert (status, len(losses)) == (0, 5), output
    assert losses[-1] < losses[0] / 2
