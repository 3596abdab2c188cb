"""What tests in several folders share."""

import json
import os
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from ampbridge import AmpWarning, Policy, TrainingAborted, presets

THOROUGH = bool(os.environ.get("AMPBRIDGE_THOROUGH"))
"""Set by `make test-full`, which also runs the tests marked `long`."""
ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
TUTORIAL = ROOT / "examples" / "tutorial_backend"
TRACES = {path.stem: json.loads(path.read_text()) for path in sorted((DATA / "traces").glob("*.json"))}
SAVED_STATES = json.loads((DATA / "native_state.json").read_text())


def python(*arguments, cwd=None, path=(), env=None, timeout=900):
    """Run this interpreter, with further folders to import from."""
    environment = {**os.environ, **(env or {})}
    if path:
        inherited = filter(None, [environment.get("PYTHONPATH")])
        environment["PYTHONPATH"] = os.pathsep.join([*map(str, path), *inherited])
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=timeout)


def output_of(*arguments, **settings):
    done = python(*arguments, **settings)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def lay_out_plugins(folder, **entry_points):
    """Make `folder` hold an installed package's metadata, so that its plugins are found as a stranger's."""
    metadata = folder / "strangers-1.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: strangers\nVersion: 1.0\n")
    lines = [f"{name} = {module}" for name, module in entry_points.items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[ampbridge]", *lines]))
    return folder


def python_blocks(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    return blocks


def run_page(page, folder):
    """Run a page's Python blocks, in order, as one script."""
    script = folder / "page.py"
    script.write_text("\n".join(python_blocks(page)))
    return output_of(script, cwd=folder)


def assert_example_learns(name, *arguments):
    losses = [float(x) for x in re.findall(r"  loss (\S+)", output_of(ROOT / "examples" / name, *arguments))]
    assert len(losses) > 2
    assert losses[-1] < losses[0] / 2


def _is_power_of_two(value):
    return np.frexp(value)[0] == 0.5


def replay(harness, rule, overflows, expected, raises_at=None):
    """Train through a recorded trace, up to the step where the original leaves float32's normal range."""
    run = harness.dictated(Policy("float16", loss_scale=rule))
    exact = _is_power_of_two(rule.growth_factor) and _is_power_of_two(rule.backoff_factor)
    exact = exact and all(
        float(np.float32(v)) == v for v in (rule.init_scale, rule.min_scale, rule.max_scale)
    )

    def step(flag):
        scale = run.step(0, overflow=flag == "1").scale
        run.amp.check()
        return scale

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AmpWarning)
        for index, recorded in enumerate(map(float, expected)):
            scale = step(overflows[index])
            assert 2.0**-126 <= scale < 2.0**128
            if not 2.0**-126 <= recorded <= float(np.finfo(np.float32).max):
                return
            assert scale == (recorded if exact else pytest.approx(recorded, rel=1e-5, abs=0)), f"step {index}"
        if raises_at is not None:
            assert raises_at == len(expected)
            with pytest.raises(TrainingAborted):
                step(overflows[raises_at])


def replay_trace(harness, dialect, case):
    rule = getattr(presets, dialect)(**case["args"])
    replay(harness, rule, case["overflow"], case["scale_after"], case.get("raises_at"))


def replay_saved_state(harness, dialect, case):
    rule = presets.from_state(dialect, case["state"], **case["args"])
    replay(harness, rule, case["overflow_after"], case["scale_after_restored"])
