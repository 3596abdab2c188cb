"""Train the equivalence suite's models under `exact` on the GPU and on the CPU, and compare every bit."""

import argparse
import dataclasses
import os
import sys

from ampbridge.equivalence.runs import Run
from ampbridge.equivalence.verdicts import compare_runs
from ampbridge.equivalence.worker import Job, run_job
from ampbridge.equivalence.workloads import DEFAULT_STEPS, Case


def train(cases: list[Case], device: str) -> list[Run]:
    """The child process trains on the GPU if it sees one."""
    runs = run_job(Job("torch", "eager", cases, None, thorough=False), lambda: True)
    return [dataclasses.replace(run, mode=f"on the {device}") for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int)
    steps = parser.parse_args().steps
    cases = [
        Case(workload, dtype, level, "exact", steps or usual)
        for workload, usual in DEFAULT_STEPS.items()
        for dtype, level in (("float16", "O2"), ("bfloat16", "O1"))
    ]
    on_gpu = train(cases, "GPU")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    faults = []
    for cpu, gpu in zip(train(cases, "CPU"), on_gpu, strict=True):
        found = [verdict.fault for verdict in compare_runs([cpu, gpu]) if verdict.fault]
        result = "DIFFERENT" if found else f"identical, last loss {gpu.losses[-1]:.9g}"
        print(f"{gpu.case!s:26}{len(gpu.losses):4} steps{sum(gpu.skipped):4} skips  {result}")
        faults += found
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
