"""An accelerator for Paddle's CPU wheel: a custom device whose kernels are the CPU's, with half forms too.

Tensors on it hold real values, in real half dtypes, and Paddle's own AMP works there. A kernel refuses operands
of mixed dtypes, as a GPU's does. It counts launches, memory and reads by the host. It has no streams and no
timings, and its flash attention can be put in a program but not run.

Paddle looks for devices when it is imported, so this is a pytest plugin for a process of its own:

    python -m pytest -p plugins.paddle.device.simulated ...
"""

import collections
import contextlib
import ctypes
import dataclasses
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

DEVICE = "simulated:0"
HERE, PADDLE = Path(__file__).parent, Path(importlib.util.find_spec("paddle").origin).parent

ONLY_WIDE = """rnn bilinear mv cholesky cholesky_solve determinant slogdet eig eigh eigvals eigvalsh inverse lstsq lu
    lu_solve lu_unpack matrix_power matrix_rank qr solve svd svdvals triangular_solve fft_c2c fft_c2r fft_r2c complex
    bce_loss nll_loss log_loss kldiv_loss warpctc warprnnt hsigmoid_loss sigmoid_cross_entropy_with_logits
    grid_sample roi_align spectral_norm deformable_conv fold unpool unpool3d cumprod repeat_interleave"""
"""Kernels with no half form here. Nor have their gradients."""
MIXING = "cast batch_norm batch_norm_infer layer_norm full_like sum scale"
"""Kernels whose operands may have different dtypes."""


def _built(source, *options):
    """Compile a library, once for each environment, and return its path."""
    stamp = hashlib.sha256((HERE / source).read_bytes() + str((PADDLE, PADDLE.stat().st_mtime)).encode())
    # Paddle loads every library in a device's folder, so each has its own.
    library = Path(sys.prefix, "var", f"simulated_paddle_{stamp.hexdigest()[:16]}", "library.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parents[1]) as folder:
            draft = Path(folder, library.name)
            compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-w", "-shared", "-fPIC"]
            includes = [f"-I{PADDLE / 'include' / part}" for part in ("", "third_party")]
            subprocess.run([*compiler, *includes, HERE / source, *options, "-o", draft], check=True)
            draft.replace(library)
    return library


def _start():
    assert "paddle" not in sys.modules, "The simulated device must be loaded before Paddle."
    runtime = _built("runtime.cpp")
    os.environ["CUSTOM_DEVICE_ROOT"] = str(runtime.parent)
    import paddle

    del os.environ["CUSTOM_DEVICE_ROOT"]
    libraries = [f"-L{PADDLE / 'libs'}", "-lphi_core", "-lcommon"]
    kernels = ctypes.CDLL(_built("kernels.cpp", "-DPADDLE_WITH_CUSTOM_DEVICE", *libraries))
    kernels.take_launches.restype = ctypes.c_char_p
    only_wide, mixing = set(ONLY_WIDE.split()), set(MIXING.split())
    for name in {*paddle.base.core._get_registered_phi_kernels("function"), "flash_attn", "flash_attn_grad"}:
        forward = name.removesuffix("_grad").removesuffix("_double").removesuffix("_triple")
        kernels.simulate(name.encode(), forward not in only_wide, forward in mixing, forward == "flash_attn")
    return ctypes.CDLL(runtime), kernels


_runtime, _kernels = _start()


def allocated():
    """Return how many bytes the kernels' results still hold."""
    return _kernels.live_bytes()


@dataclasses.dataclass
class Counts:
    reads: int = 0
    """How many times the host has waited for a value."""
    launches: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """How many times each kernel has run, under names such as `matmul:float16`."""


@contextlib.contextmanager
def counted():
    """Yield the counts of a block, which are filled in when it ends."""
    counts, reads = Counts(), _runtime.simulated_reads()
    _kernels.take_launches()
    yield counts
    counts.reads = _runtime.simulated_reads() - reads
    counts.launches = collections.Counter(_kernels.take_launches().decode().split())
