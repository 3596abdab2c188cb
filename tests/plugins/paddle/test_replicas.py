"""DataParallel on two real processes, started by paddle.distributed.launch."""

import contextlib
import re
import runpy
import sys
from pathlib import Path

import paddle
import pytest

import replica_scenarios as shared
from ampbridge import MixedPrecision, Policy, optim
from ampbridge.conformance.harness import Harness
from ampbridge_paddle.testing.kit import PaddleKit

WORKER = Path(__file__).with_name("replica_worker.py")
EXAMPLE = Path(__file__).parents[3] / "examples" / "replicas_paddle.py"
HARNESS = Harness(PaddleKit("dygraph", contextlib.ExitStack()))


def launch(*arguments, cwd):
    """The status, and the first replica's log followed by the second's."""
    options = ["--nproc_per_node", 2, "--host", "127.0.0.1", "--log_dir", "log"]
    status, output = shared.launch(
        sys.executable, "-m", "paddle.distributed.launch", *options, *arguments, cwd=cwd
    )
    return status, "".join(log.read_text() for log in sorted(cwd.glob("log/workerlog.*"))) or output


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data_parallel")
    shared.alone(HARNESS, folder)
    return folder, launch(WORKER, folder, cwd=folder)[1]


@pytest.mark.parametrize("name", runpy.run_path(str(WORKER))["SCENARIOS"])
def test_scenario(launched, name):
    shared.assert_passed(name, *launched)


def test_one_process_resumes_what_two_saved(launched):
    shared.resumes_alone(HARNESS, launched[0])


def test_the_checkpoint_from_before_a_death_is_whole(launched):
    run = HARNESS.dictated(Policy("float16", loss_scale=8))
    run.amp.load(launched[0] / "last")
    assert run["w"] == pytest.approx(0.9)


def test_a_wrapper_in_a_single_process_trains_under_the_inner_names():
    with pytest.warns(UserWarning, match="single-card"):
        model = paddle.DataParallel(paddle.nn.Linear(2, 1))
    amp = MixedPrecision(model, optim.SGD(), Policy("bfloat16"))
    assert amp.trainable_names == ("weight", "bias")
    assert amp.step(lambda: model(paddle.ones([2])).sum()).applied


@pytest.mark.long
def test_the_example_learns(tmp_path):
    status, output = launch(EXAMPLE, cwd=tmp_path)
    losses = [float(loss) for loss in re.findall(r"  loss (\S+)", output)]
    assert (status, len(losses)) == (0, 5), output
    assert losses[-1] < losses[0] / 2
