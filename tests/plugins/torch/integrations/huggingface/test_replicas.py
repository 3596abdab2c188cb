"""The Trainer and accelerate's `prepare` on two real processes. The scenarios are in replica.py."""

import sys
from pathlib import Path

import pytest

from ampbridge_torch.devices import default_device
from replica_scenarios import free_port, launch

USUAL = ["like_stock", "resumes_after_one_rank_overflowed", "accelerates_loop"]
FURTHER = ["second_trainer", "further_combinations"]

pytestmark = pytest.mark.skipif(
    default_device().type != "cpu", reason="they use gloo; set CUDA_VISIBLE_DEVICES=''"
)


@pytest.mark.parametrize("names", [USUAL, pytest.param(FURTHER, marks=pytest.mark.long)])
def test_two_processes(names, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    program = Path(__file__).with_name("replica.py")
    status, output = launch(*torchrun, *address, program, *names, cwd=tmp_path, seconds=240)
    assert (status, [output.count(f"passed {name}\n") for name in names]) == (0, [2] * len(names)), output
