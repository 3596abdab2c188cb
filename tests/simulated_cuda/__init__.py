"""A simulated CUDA device for a CPU build of torch. Import it before torch, or run `pytest -p simulated_cuda`.

Tensors hold real values, since the CPU's kernels compute them. CUDA's autocast lists, autograd's device thread
and every branch on `is_cuda` are the real ones. It refuses mixed devices as CUDA does, and `recorded` counts
launches, bytes moved, memory and waits. It has no cuDNN, flash attention, streams, pinned memory, NCCL or
inductor, and its timings mean nothing.
"""

import ctypes
import sys

from simulated_cuda import build

if "torch" in sys.modules:
    raise ImportError("Import simulated_cuda before torch, which has already looked for its devices.")
ctypes.CDLL(str(build.library()))

from simulated_cuda import kernels, runtime  # noqa: E402
from simulated_cuda.kernels import without_float64  # noqa: E402
from simulated_cuda.records import allocated, recorded  # noqa: E402

__all__ = ["allocated", "recorded", "without_float64"]

kernels.register()
runtime.install()


def pytest_report_header():
    return "cuda: a SIMULATED device, with the CPU's kernels"
