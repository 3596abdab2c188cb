"""DDP and FSDP2 on two processes that each have a simulated device, with a group that acts as NCCL does."""

import shutil

import pytest

import replica_scenarios as shared
from plugins.torch.cuda import replica_on_device as replica
from plugins.torch.replicas.test_replicas import HARNESS, torchrun
from support import THOROUGH

ENGINES = list(replica.ENGINES) if THOROUGH else ["ddp", "offload"]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder, alone = tmp_path_factory.mktemp("replicas"), tmp_path_factory.mktemp("alone")
    shared.alone(HARNESS, alone)
    for engine in ENGINES:
        shutil.copytree(alone, folder / engine)
    return folder, torchrun(replica.__file__, folder, *ENGINES, cwd=folder)[1]


@pytest.mark.long
@pytest.mark.parametrize("name", replica.SCENARIOS)
@pytest.mark.parametrize("engine", ENGINES)
def test_scenario(played, engine, name):
    folder, output = played
    shared.assert_passed(name, folder / engine, output)
