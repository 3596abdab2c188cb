"""Runs tests on the simulated accelerator, which needs a process of its own."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from plugins.paddle.support import long_unless

HERE = Path(__file__).parent
TESTS = HERE.parents[2]
SUITES = {
    "own": [HERE / "casting_cases.py", HERE / "update_cases.py"],
    "layers": [HERE.parent / "sweeps" / "test_layers.py", "-k", "near_float32 and native"],
    "conformance": [
        "--ampbridge-backend=paddle",
        "--pyargs",
        "ampbridge.conformance",
        "-k",
        "dygraph and not 2000",
    ],
}


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="The device calls kernels by their ABI."
)
@pytest.mark.parametrize("suite", [long_unless(name == "own", name) for name in SUITES])
def test_on_the_simulated_device(suite):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    options = ["-q", "--tb=short", "--show-capture=no", "-p", "plugins.paddle.device.simulated"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *SUITES[suite]],
        cwd=TESTS.parent,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=1500,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
