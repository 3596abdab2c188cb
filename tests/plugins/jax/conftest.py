import gc
import os

import jax

from support import THOROUGH


def pytest_configure(config):
    """Make the whole session cheaper, the conformance tests included. Most of its time goes to compiling."""
    gc.freeze()
    gc.set_threshold(50_000)
    if not THOROUGH:  # LLVM's optimisations. XLA's own, which drop roundings, still run.
        flags = ["--xla_backend_optimization_level=0"]
        flags += ["--xla_cpu_use_fusion_emitters=false"] * jax.__version__.startswith("0.10.")
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
