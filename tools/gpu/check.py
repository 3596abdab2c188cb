"""Test and time this checkout on a CUDA GPU, with the torch that is installed. It installs and downloads nothing.

The parts are `tests` (the torch tests, on `cuda`), `exact` (the GPU's exact runs against the CPU's) and `speed`
(transformers beside GradScaler). All start at once, and the benchmarks are timed when the others have ended.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PARTS, SIZES = ("tests", "exact", "speed"), ("small", "large")
REQUIRED = ("torch", "numpy", "ml_dtypes", "pluggy", "safetensors")
OPTIONAL = {
    "tests/conformance/test_model_based.py": ("hypothesis",),
    "tests/conformance/test_user_programs.py": ("lightning",),
    "tests/plugins/torch/integrations/huggingface": ("transformers", "accelerate", "peft"),
    "tests/plugins/torch/integrations/test_hugging_face.py": ("transformers", "peft"),
    "tests/plugins/torch/integrations/test_keras_layers.py": ("keras",),
    "tests/plugins/torch/integrations/test_lightning.py": ("lightning",),
    "tests/plugins/torch/sweeps/test_architectures.py": ("transformers",),
    "tests/plugins/torch/sweeps/test_operations.py": ("expecttest", "scipy"),
    "tests/plugins/torch/sweeps/test_diagnoses.py": ("transformers",),
    "tests/plugins/torch/test_docs.py": ("lightning", "transformers", "accelerate"),
    "tests/plugins/torch/test_released_names.py": ("lightning",),
}
"""Tests that are left out, and named, on a machine that lacks one of their packages."""
FOR_SIMULATION = "tests/plugins/torch/cuda"
SHARE_FOR_TIMING = 0.15
READY = "Ready to be timed."
FIND_GPU = """
import torch
found = torch.cuda.is_available()
print(torch.cuda.get_device_name() if found else "", torch.__version__, sep=", torch ")
"""


def missing(modules: Sequence[str]) -> list[str]:
    return [module for module in modules if importlib.util.find_spec(module) is None]


def environment(folder: Path) -> dict[str, str]:
    """Variables under which a child finds this checkout and its entry points, ahead of any installed copy."""
    entries = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["ampbridge"]
    lines = ["[ampbridge]", *(f"{name} = {module}" for name, module in entries.items())]
    metadata = folder / "ampbridge-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: ampbridge\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    paths = [folder, ROOT, ROOT / "plugins", *filter(None, [os.environ.get("PYTHONPATH")])]
    defaults = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    fixed = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    return defaults | dict(os.environ) | fixed


class Child:
    """A Python process with a log. Leaving the `with` block ends it, and whatever it has started."""

    def __init__(self, name: str, arguments: Sequence[object], folder: Path, env: dict[str, str]) -> None:
        self.name, self._log = name, folder / f"{name}.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=env,
                start_new_session=True,
            )

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()

    def _output(self) -> str:
        return self._log.read_text("utf-8", "replace")

    def warm_up(self, deadline: float) -> None:
        while self._process.poll() is None and READY not in self._output() and time.monotonic() < deadline:
            time.sleep(0.1)

    def finish(self, deadline: float) -> str | None:
        """Close its input, which a benchmark waits for, and print its output. Return what went wrong, if anything."""
        try:
            self._process.communicate(timeout=max(deadline - time.monotonic(), 0.01))
            fault = f"ended with status {self._process.returncode}" if self._process.returncode else None
        except subprocess.TimeoutExpired:
            self.__exit__()
            fault = "ran out of time; allow more with --minutes"
        output = self._output().replace(f"{READY}\n", "").rstrip()
        print(f"\n== {self.name}: {fault or 'passed'}\n{output}", flush=True)
        return fault and f"{self.name} {fault}"


def left_out() -> dict[str, list[str]]:
    return {path: lacking for path, modules in OPTIONAL.items() if (lacking := missing(modules))}


def checks(options: argparse.Namespace) -> Iterator[tuple[str, list[object]]]:
    if "exact" in options.part:
        yield "exact", [HERE / "exact.py", *(["--steps", options.steps] if options.steps else [])]
    for shard in range(options.jobs if "tests" in options.part else 0):
        command: list[object] = [HERE / "shard.py", shard, options.jobs, "-q", "-p", "no:cacheprovider"]
        command += ["--tb=short", "--show-capture=no", "--disable-warnings", "-k", options.k]
        command += [f"--ignore={path}" for path in (FOR_SIMULATION, *left_out())]
        command += ["--ampbridge-backend", "torch", "--pyargs", "ampbridge.conformance"]
        yield f"tests {shard + 1} of {options.jobs}", [*command, "tests/conformance", "tests/plugins/torch"]


def benchmarks(options: argparse.Namespace) -> Iterator[tuple[str, list[object]]]:
    for size in options.size if "speed" in options.part else ():
        for mode, compiler in (("eager", []), ("compiled", ["--compiler", options.compiler])):
            settings = ["--rounds", options.rounds, "--ready", READY, *compiler]
            yield f"speed, {size}, {mode}", [HERE / "speed.py", size, *settings]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = min(os.cpu_count() or 1, 8)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--minutes", type=float, default=9.5, help="stop and fail after this long (9.5)")
    parser.add_argument("--jobs", type=positive, default=jobs, help=f"processes for the tests ({jobs})")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="select tests, as in pytest")
    parser.add_argument("--steps", type=positive, help="steps of each exact run (the workload's own)")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES, help="the transformers to time")
    parser.add_argument("--rounds", type=positive, default=30, help="timings of each contender (30)")
    parser.add_argument("--compiler", default="inductor", help="the backend of torch.compile (inductor)")
    return parser.parse_args()


def require_gpu(parts: Sequence[str]) -> None:
    if lacking := missing([*REQUIRED, *(["pytest"] if "tests" in parts else [])]):
        sys.exit(
            f"{sys.executable} lacks {', '.join(lacking)}. Install that, or name another Python in PYTHON."
        )
    done = subprocess.run([sys.executable, "-c", FIND_GPU], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stderr}\ntorch cannot start in {sys.executable}.")
    found = done.stdout.strip().rpartition("\n")[2]
    if found.startswith(","):
        sys.exit(f"There is no GPU:{found[1:]} in {sys.executable} finds no CUDA device. Nothing was tested.")
    print(f"{found}, Python {sys.version.split()[0]}", flush=True)


def main() -> None:
    began, options = time.monotonic(), parse()
    require_gpu(options.part)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    end = began + 60 * options.minutes
    timing = end - (end - began) * SHARE_FOR_TIMING * ("speed" in options.part)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, env = Path(name), environment(Path(name))
        with_harness = env | {"PYTHONPATH": os.pathsep.join([env["PYTHONPATH"], str(ROOT / "benchmarks")])}
        timed = [stack.enter_context(Child(*job, folder, with_harness)) for job in benchmarks(options)]
        without_tf32 = env | {"NVIDIA_TF32_OVERRIDE": "0"}  # The tests' float32 references must be float32.
        others = [stack.enter_context(Child(*job, folder, without_tf32)) for job in checks(options)]
        faults = [child.finish(timing) for child in others]
        for child in timed:
            child.warm_up(timing)
        faults += [child.finish(end) for child in timed]
    print()
    for path, lacking in left_out().items() if "tests" in options.part else ():
        print(f"Left out for lack of {' and '.join(lacking)}: {path}")
    seconds = f"{time.monotonic() - began:.0f} seconds"
    if any(faults):
        sys.exit(f"FAILED after {seconds}: {', '.join(filter(None, faults))}.")
    print(f"Passed in {seconds}: {', '.join(options.part)}.")


if __name__ == "__main__":
    main()
