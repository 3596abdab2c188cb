"""What two replicas must do, written once for every engine that runs one replica in each process.

A worker script calls `serve` with a Kit whose models are wrapped in the engine. Both processes then play
every scenario, and `outcomes` reads what each found. Running the same scenarios on a plain kit in one
process gives the figures to compare with.
"""

import contextlib
import io
import json
import math
import os
import re
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

from ampbridge import AmpError, CheckpointError, DynamicScale, Logger, Policy, SettingError, optim
from ampbridge.conformance.harness import Dictated, Harness, Session, assert_same_state, batches

SCENARIOS = {}
DATA = batches(48, overflows=[5, 18])


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def policy_for(replicas, accumulate=1, **settings):
    """One process takes as many micro-batches in a window as all the replicas together."""
    settings = {"level": "O2", "arithmetic": "exact", "clip_norm": 0.5, **settings}
    scale = DynamicScale(256, growth_interval=3)
    return Policy("float16", loss_scale=scale, accumulate=accumulate * 2 // replicas, **settings)


def masters(run):
    """In an order that does not depend on the framework's layout."""
    return [sorted(array.ravel().tolist()) for array in run.amp.master_weights().values()]


def train(run, data, rank=0, replicas=1):
    reports = [run.run(*batch) for batch in data[rank::replicas]]
    return [(r.skipped, r.scale, str(r.grad_norm)) for r in reports if r.applied or r.skipped]


def alone(harness, folder):
    """Run before the replicas start: what one process gets, and a checkpoint for them to resume."""
    run = harness.network(policy_for(1), optim.AdamW(0.01))
    train(run, DATA[:24])
    run.amp.save(folder / "from_one")
    results = {"windows": train(run, DATA[24:]), "masters": masters(run)}
    for name, optimizer in (("neutral", optim.SGD(0.1, 0.9)), ("native", harness.native("momentum"))):
        run = harness.network(policy_for(1, 3, arithmetic="native"), optimizer)
        results[name] = {"windows": train(run, DATA), "masters": masters(run)}
    (folder / "alone.json").write_text(json.dumps(results))


def expected(folder):
    return json.loads((folder / "alone.json").read_text())


@scenario
def exact_replicas_equal_one_process_bit_for_bit(harness, rank, folder):
    run = harness.network(policy_for(2), optim.AdamW(0.01))
    assert sum(skipped for skipped, *_ in train(run, DATA[:24], rank, 2)) == 2
    run.amp.save(folder / "from_two")
    assert list(map(list, train(run, DATA[24:], rank, 2))) == expected(folder)["windows"]
    assert masters(run) == expected(folder)["masters"]
    return masters(run)


@scenario
def a_checkpoint_from_one_process_resumes(harness, rank, folder):
    run = harness.network(policy_for(2), optim.AdamW(0.01), seed=1)
    run.amp.load(folder / "from_one")
    train(run, DATA[24:], rank, 2)
    assert masters(run) == expected(folder)["masters"]


def resumes_alone(harness, folder):
    """Run after the replicas have ended."""
    run = harness.network(policy_for(1), optim.AdamW(0.01), seed=1)
    run.amp.load(folder / "from_two")
    train(run, DATA[24:])
    assert masters(run) == expected(folder)["masters"]


@scenario
def accumulating_replicas_stay_within_rounding_of_one_process(harness, rank, folder):
    found = []
    for name, every in (("neutral", "window"), ("neutral", "step"), ("native", "window")):
        optimizer = optim.SGD(0.1, 0.9) if name == "neutral" else harness.native("momentum")
        run = harness.network(policy_for(2, 3, arithmetic="native", reduce_every=every), optimizer)
        windows, wanted = train(run, DATA, rank, 2), expected(folder)[name]
        assert [list(w[:2]) for w in windows] == [w[:2] for w in wanted["windows"]]
        for ours, theirs in zip(masters(run), wanted["masters"], strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=2.0**-11)
        found.append(masters(run))
    return found


@scenario
def a_save_in_mid_window_resumes_with_the_same_bits(harness, rank, folder):
    for make in (lambda: optim.AdamW(0.01), lambda: harness.native("adamw", 0.01)):
        unbroken, resumed = (harness.network(policy_for(2, 3), make(), seed=seed) for seed in (0, 1))
        train(unbroken, DATA[:16], rank, 2)
        unbroken.amp.save(folder / "mid_window")
        resumed.amp.load(folder / "mid_window")
        assert train(resumed, DATA[16:36], rank, 2) == train(unbroken, DATA[16:36], rank, 2)
        assert_same_state(resumed.amp.state_dict(), unbroken.amp.state_dict(), ignoring=("buffer/", "undo/"))


@scenario
def a_fault_on_the_second_replica_is_everyones(harness, rank, folder):
    for level in ("O1", "O2"):
        run = harness.dictated(Policy("float16", level=level, loss_scale=DynamicScale(1024)))
        report = run.step(1, overflow=rank == 1)
        assert (report.skipped, report.scale, report.overflowed, run["w"]) == (True, 512, ("trap",), 1)
        report = run.step(math.nan if rank else 1)
        assert (report.forward_fault, report.scale, run["w"]) == (True, 512, 1)
        assert run.step(3 if rank else 1).grad_norm == 2
        assert run["w"] == approx(0.8)


@scenario
def large_half_gradients_are_summed_in_float32(harness, rank, folder):
    run = harness.dictated(Policy("float16", level="O2", loss_scale=1), optim.SGD(1e-5))
    assert run.step(40000).grad_norm == 40000
    assert run["w"] == approx(0.6)


@scenario
def clipping_uses_the_norm_of_all_shards(harness, rank, folder):
    run = harness.dictated(Policy("float16", loss_scale=64, clip_norm=1), optim.SGD(1), {"w": [0, 0]})
    assert run.step([0, 8] if rank else [6, 0]).grad_norm == 5
    assert run["w"] == approx([-0.6, -0.8])


@scenario
def weights_count_across_replicas_and_a_short_window_is_flushed(harness, rank, folder):
    run = harness.dictated(Policy("float16", loss_scale=8), keyword="weight")
    assert run.step(0 if rank else 4, then=3 if rank else 1).grad_norm == 1
    assert run.step(math.nan if rank else 2, then=0 if rank else 5).grad_norm == 2
    run = harness.dictated(Policy("float16", loss_scale=8, accumulate=3), keyword="weight")
    run.step(8 if rank else 0, then=1)
    run.step(0, then=1 if rank else 5)
    assert run.flush().grad_norm == 1
    assert run["w"] == approx(0.9)


@scenario
def a_weight_unused_late_in_the_window_or_always(harness, rank, folder):
    weights = {"a": 1, "b": 1, "never": 1}
    both = harness.dictated(
        Policy("float32", accumulate=2), optim.SGD(0.1, weight_decay=1), weights, used=["a", "b"]
    )
    both.step(1, 6 if rank else 2)
    Dictated(harness.kit, both.model, both.amp, ["a"], None).step(1)
    assert (both["a"], both["b"], both["never"]) == approx((0.8, 0.7, 1))


@scenario
def a_replica_without_gradients_joins_the_decision(harness, rank, folder):
    run = harness.dictated(Policy("float16", loss_scale=8))
    idle = Session(harness.kit, run.model, run.amp, lambda x: harness.kit.total(x, x))
    for overflow in (False, True, False):
        report = idle.run([1.0]) if rank else run.step(2, overflow=overflow)
        assert report.skipped == overflow
    assert run["w"] == approx(0.8)


@scenario
def different_policies_are_refused(harness, rank, folder):
    with pytest.raises(
        SettingError, match="loss_scale.growth_interval: process 0 has 5, and process 1 has 6"
    ):
        harness.dictated(Policy("float16", loss_scale=DynamicScale(growth_interval=5 + rank)))


@scenario
def one_process_writes_and_logs(harness, rank, folder):
    run, output = harness.dictated(Policy("float16")), io.StringIO()
    run.amp.save(folder / f"written_by_{rank}")
    assert [path.name for path in folder.glob("written_by_*")] == ["written_by_0"]
    with pytest.raises(CheckpointError, match="Cannot write"):
        run.amp.save(folder / "missing" / "state")
    logger = Logger(every=1, file=output)
    log = harness.kit.function(lambda *batch: {"none": logger.log(run.amp.step(run.loss_fn, *batch), 1)})
    log(np.zeros((), np.float32), np.ones(1, np.float32))
    assert len(output.getvalue().splitlines()) == 1 - rank


@scenario
def a_replica_diagnoses_alone_or_is_refused(harness, rank, folder):
    run, found = harness.network(Policy("float16", loss_scale=8)), []
    diagnose = harness.kit.function(lambda *batch: found.append(run.amp.diagnose(run.loss_fn, *batch)) or {})
    x, slope = DATA[rank]
    for _ in range(3):
        try:
            if rank == 0:
                diagnose(x * 1e6, slope)
                assert found.pop().cause == "overflow"
        except AmpError as error:
            found.append(str(error))
        assert run.run(x, slope).applied
    assert all(re.search("(FSDP2|strategy).*one device", refusal) for refusal in found)
    return masters(run)


def serve(kit, rank, folder, scenarios=SCENARIOS):
    """Play the scenarios in order. A failure may have left the replicas out of step, so it ends the run."""
    results = {}
    for name, play in scenarios.items():
        try:
            results[name] = {"found": play(Harness(kit), rank, Path(folder))}
        except (Exception, pytest.fail.Exception):
            results[name] = {"failure": traceback.format_exc()}
            raise
        finally:
            (Path(folder) / f"rank{rank}.json").write_text(json.dumps(results))


def assert_passed(name, folder, output):
    """Both replicas passed the scenario and returned the same."""
    paths = [folder / f"rank{rank}.json" for rank in (0, 1)]
    results = [json.loads(path.read_text()).get(name) if path.exists() else None for path in paths]
    assert None not in results, f"the scenario did not run:\n{output[-5000:]}"
    for result in results:
        assert "failure" not in result, result["failure"]
    assert results[0] == results[1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(*command, cwd, seconds=400, env=None):
    """Run a launcher and its replicas, which talk on 127.0.0.1 and cannot outlive `seconds`.

    Some engines listen on every interface whatever they are told, so where the system allows it they get a
    network namespace that has only the loopback.
    """
    command = list(map(str, command))
    if (
        shutil.which("unshare")
        and subprocess.run(["unshare", "-n", "true"], capture_output=True).returncode == 0
    ):
        command = ["unshare", "-n", sys.executable, "-S", "-c", _LOOPBACK_UP, *command]
    paths = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": paths,
        **(env or {}),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, env=env, start_new_session=True, **pipes) as launcher:
        try:
            output, _ = launcher.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            launcher.terminate()  # A launcher passes this on to replicas in sessions of their own.
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(40)
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, 9)
    return launcher.returncode, output


_LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
os.execvp(sys.argv[1], sys.argv[1:])
"""
