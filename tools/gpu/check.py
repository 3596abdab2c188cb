"""Test and time this checkout on a CUDA GPU, with the torch and the JAX that are installed. It downloads nothing.

The parts are `tests` (each framework's tests, on the GPU), `exact` (the GPU's exact runs against the CPU's) and `speed`
(transformers beside the framework's own recipe). All start at once, and the benchmarks are timed last.
"""

import argparse
import contextlib
import importlib.util
import os
import re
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
REQUIRED = ("numpy", "ml_dtypes", "pluggy", "safetensors")
OPTIONAL = {
    "tests/conformance/test_model_based.py": ("hypothesis",),
    "tests/conformance/test_user_programs.py": ("lightning",),
    "tests/plugins/torch/fp8/test_torchao.py": ("torchao",),
    "tests/plugins/torch/integrations/huggingface": ("transformers", "accelerate", "peft"),
    "tests/plugins/torch/integrations/test_hugging_face.py": ("transformers", "peft"),
    "tests/plugins/torch/integrations/test_keras_layers.py": ("keras",),
    "tests/plugins/torch/integrations/test_lightning.py": ("lightning",),
    "tests/plugins/torch/kernels/test_rounding_oracles.py": ("optimi", "torchao"),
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
JAX_TESTS = "tests/plugins/jax"
JAX_OPTIONAL = ("flax", "optax", "equinox", "hypothesis", "torch", "transformers")
"""A file of JAX's tests is left out if it imports one of these that is missing."""
JAX_IN_PART = {
    f"{JAX_TESTS}/test_compiling.py::TestFlax": ("flax",),
    f"{JAX_TESTS}/test_compiling.py::TestFunctional::test_nothing_is_compiled_or_read_after_the_first_step[optax]": (
        "optax",
    ),
}
ON_TWO_CPUS = f"{JAX_TESTS}/test_sharding.py"
FLAX = ("flax", "optax")
FIND_GPU = {
    "torch": """
import torch
found = torch.cuda.is_available()
print(torch.cuda.get_device_name() if found else "", torch.__version__, sep=", torch ")
""",
    "jax": """
import jax
device = jax.devices()[0]
print(device.device_kind if device.platform == "gpu" else "", jax.__version__, sep=", jax ")
""",
}
SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
"""Each JAX process would otherwise take three quarters of the GPU's memory."""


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
    return defaults | dict(os.environ) | fixed | SHARING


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


def imports_of(path: Path) -> set[str]:
    """The packages that a test file imports, by itself or through a helper in a folder of the tests."""
    found = set(re.findall(r"^(?:from|import) (\w+)", path.read_text(), re.MULTILINE))
    helpers = (
        folder / f"{name}.py" for name in found for folder in (path.parent, ROOT / JAX_TESTS, ROOT / "tests")
    )
    return found.union(*(imports_of(helper) for helper in helpers if helper.exists() and helper != path))


def left_out(backend: str) -> dict[str, list[str]]:
    """Files, folders and tests, each with the packages that it lacks."""
    needs: dict[str, Sequence[str]] = dict(OPTIONAL)
    if backend == "jax":
        files = sorted(
            path for folder in (JAX_TESTS, "tests/conformance") for path in (ROOT / folder).rglob("test_*.py")
        )
        needs = {str(path.relative_to(ROOT)): sorted(imports_of(path) & {*JAX_OPTIONAL}) for path in files}
        needs |= {**JAX_IN_PART, "tests/conformance": FLAX}
    return {path: lacking for path, modules in needs.items() if (lacking := missing(modules))}


def selection(backend: str) -> list[str]:
    """pytest's arguments for the tests of a backend that can run here."""
    lacking = left_out(backend)
    found = [
        f"--{'deselect' if '::' in path else 'ignore'}={path}"
        for path in (FOR_SIMULATION, ON_TWO_CPUS, *lacking)
    ]
    if "tests/conformance" not in lacking:
        found += ["--pyargs", "ampbridge.conformance", "tests/conformance"]
    return [*found, "--ampbridge-backend", backend, f"tests/plugins/{backend}"]


def checks(options: argparse.Namespace) -> Iterator[tuple[str, list[object]]]:
    for backend in options.backend:
        prefix, script = ("", "exact.py") if backend == "torch" else ("jax ", "jax_plain.py")
        if "exact" in options.part:
            yield f"{prefix}exact", [HERE / script, *(["--steps", options.steps] if options.steps else [])]
        for shard in range(options.jobs if "tests" in options.part else 0):
            command: list[object] = [HERE / "shard.py", shard, options.jobs, "-q", "-p", "no:cacheprovider"]
            command += ["--tb=short", "--show-capture=no", "--disable-warnings", "-k", options.k]
            yield f"{prefix}tests {shard + 1} of {options.jobs}", [*command, *selection(backend)]


def benchmarks(options: argparse.Namespace) -> Iterator[tuple[str, list[object]]]:
    settings = ["--rounds", options.rounds, "--ready", READY]
    for size in options.size if "speed" in options.part else ():
        if "torch" in options.backend:
            for mode, compiler in (("eager", []), ("compiled", ["--compiler", options.compiler])):
                yield f"speed, {size}, {mode}", [HERE / "speed.py", size, *settings, *compiler]
        if "jax" in options.backend:
            for dtype in ("float16", "bfloat16"):
                plain = ["--plain"] if missing(FLAX) else []
                yield f"jax speed, {size}, {dtype}", [HERE / "jax_speed.py", size, dtype, *settings, *plain]


def omissions(options: argparse.Namespace) -> Iterator[tuple[str, list[str]]]:
    for backend in options.backend if "tests" in options.part else ():
        for path, lacking in left_out(backend).items():
            yield "JAX's conformance tests" if path == "tests/conformance" else path, lacking
    if "jax" in options.backend and "speed" in options.part and missing(FLAX):
        yield "JAX's transformer. A plain MLP was timed instead.", missing(FLAX)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    jobs = min(os.cpu_count() or 1, 8)
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--backend", nargs="+", choices=tuple(FIND_GPU), help="default: all that find a GPU")
    parser.add_argument("--jax-on-cpu", action="store_true", help="rehearse JAX's parts, which tests no GPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop and fail after this long (9.5)")
    parser.add_argument(
        "--jobs", type=positive, default=jobs, help=f"processes for each backend's tests ({jobs})"
    )
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="select tests, as in pytest")
    parser.add_argument("--steps", type=positive, help="steps of each exact run (the workload's own)")
    parser.add_argument("--size", nargs="+", choices=SIZES, default=SIZES, help="the transformers to time")
    parser.add_argument("--rounds", type=positive, default=30, help="timings of each contender (30)")
    parser.add_argument("--compiler", default="inductor", help="the backend of torch.compile (inductor)")
    return parser.parse_args()


def device_of(backend: str) -> str:
    """Such as "NVIDIA H100, torch 2.13". Without a GPU, nothing comes before the comma."""
    command, env = [sys.executable, "-c", FIND_GPU[backend]], os.environ | SHARING
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=env)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{backend} cannot start in {sys.executable}. --backend can name another.")
    return done.stdout.strip().rpartition("\n")[2]


def backends_with_gpu(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The backends to test, and why the others that are installed are not. One that was named must have a GPU."""
    wanted = options.backend or [name for name in FIND_GPU if not missing([name])] or ["torch"]
    if lacking := missing([*wanted, *REQUIRED, *(["pytest"] if "tests" in options.part else [])]):
        sys.exit(
            f"{sys.executable} lacks {', '.join(lacking)}. Install that, or name another Python in PYTHON."
        )
    found = {name: device_of(name) for name in wanted}
    if options.jax_on_cpu and found.get("jax", "").startswith(","):
        found["jax"] = f"No GPU (a rehearsal on the CPU){found['jax']}"
    usable = [name for name, device in found.items() if not device.startswith(",")]
    idle = [
        f"{found[name][2:]} in {sys.executable} finds no CUDA device." for name in found if name not in usable
    ]
    if not usable or (idle and options.backend):
        sys.exit(f"There is no GPU: {' '.join(idle)} Nothing was tested.")
    print(f"{'; '.join(found[name] for name in usable)}, Python {sys.version.split()[0]}", flush=True)
    return usable, idle


def main() -> None:
    began, options = time.monotonic(), parse()
    options.backend, idle = backends_with_gpu(options)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
    end = began + 60 * options.minutes
    timing = end - (end - began) * SHARE_FOR_TIMING * ("speed" in options.part)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, env = Path(name), environment(Path(name))
        env["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'benchmarks'}"
        timed = [stack.enter_context(Child(*job, folder, env)) for job in benchmarks(options)]
        # The tests' float32 references must be float32. Only NVIDIA's own libraries heed the variable.
        flags = f"--xla_gpu_enable_triton_gemm=false {env.get('XLA_FLAGS', '')}"
        without_tf32 = env | {"NVIDIA_TF32_OVERRIDE": "0", "XLA_FLAGS": flags}
        others = [stack.enter_context(Child(*job, folder, without_tf32)) for job in checks(options)]
        faults = [child.finish(timing) for child in others]
        for child in timed:
            child.warm_up(timing)
        faults += [child.finish(end) for child in timed]
    print()
    for what, lacking in omissions(options):
        print(f"Left out for lack of {' and '.join(lacking)}: {what}")
    for reason in idle:
        print(f"Left out: {reason}")
    seconds = f"{time.monotonic() - began:.0f} seconds"
    if any(faults):
        sys.exit(f"FAILED after {seconds}: {', '.join(filter(None, faults))}.")
    print(f"Passed in {seconds}: {', '.join(options.part)}, for {' and '.join(options.backend)}.")


if __name__ == "__main__":
    main()
