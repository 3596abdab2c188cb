"""Running the frozen tutorial backend as an installed plugin.

It always gets a process of its own, because its modules have the same names as today's tutorial.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from release.pins import FROZEN_TUTORIAL, HERE

_ENTRY_POINTS = "[ampbridge]\ntiny = ampbridge_tiny\ncreeping = user_classes\n"


def _python(*arguments, result=None, statuses=(0,)):
    """Run Python with the plugins installed. Return the text of the file `result`, or else the output."""
    with tempfile.TemporaryDirectory() as folder:
        metadata = Path(folder, "strangers-1.0.dist-info")
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: strangers\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
        path = os.pathsep.join(map(str, [folder, FROZEN_TUTORIAL, HERE / "user_code", HERE.parent]))
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": path}
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=folder, env=environment, timeout=900
        )
        assert done.returncode in statuses, done.stdout[-3000:] + done.stderr[-6000:]
        return Path(folder, result).read_text("utf-8") if result else done.stdout


def scenarios(*calls):
    """The outcomes of functions in `scenarios.py`. Each call is a name, followed by the arguments."""
    return json.loads(_python("-m", "release.scenarios", json.dumps(calls, default=str)))


def verify():
    """What `ampbridge verify --json` writes, with the values that are the same on every machine."""
    options = ["--backend", "tiny", "--workload", "linear", "mlp", "--steps", "16", "--json", "verify.json"]
    result = json.loads(_python("-m", "ampbridge", "verify", *options, result="verify.json"))
    kept = (
        "backend",
        "mode",
        "workload",
        "dtype",
        "level",
        "arithmetic",
        "losses",
        "skipped",
        "scales",
        "fault",
    )
    outcome = {"version": result["version"], "passed": result["passed"]}
    for run in result["runs"] + result["references"]:
        outcome[f"{run['workload']} {run['backend']} {run['mode']}"] = {key: run[key] for key in kept}
    return outcome


def conformance():
    """Each conformance test's name, with `passed` or else what became of it."""
    arguments = ["-q", "-p", "no:cacheprovider", "--junitxml=report.xml", "--ampbridge-backend", "tiny"]
    arguments += ["-c", os.devnull, "--rootdir=."]  # A plugin's author has none of this project's settings.
    arguments += ["--pyargs", "ampbridge.conformance", "user_tests"]
    report = _python("-m", "pytest", *arguments, result="report.xml", statuses=(0, 1))
    results = {}
    for case in ElementTree.fromstring(report).iter("testcase"):
        faults = [f"{part.tag}: {part.get('message')}" for part in case if "message" in part.attrib]
        assert case.get("name") not in results, f"Two conformance tests are named {case.get('name')}."
        results[case.get("name")] = "; ".join(faults) or "passed"
    return results
