"""Adam without masters on a CPU, as one loop in C++. In torch's operations it would take some twenty passes.

The loop is built when a process first needs it. Where that fails, those operations serve.
"""

import ctypes
import functools
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ampbridge.backend import KernelUpdate, LowPrecision
from ampbridge.optim import Adam
from ampbridge_torch.devices import cpp_compiler
from ampbridge_torch.kernels.chunks import columns
from ampbridge_torch.kernels.draws import QuickDraws, Span
from ampbridge_torch.kernels.tables import Table

_LEAST = 2**16
"""Smaller tensors are not worth the build, and are faster together."""
_FLAGS = "-O3 -march=native -ffp-contract=off -fno-math-errno -fno-trapping-math -shared -fPIC"


@functools.cache
def loop() -> Any:
    """The function `adam` of host_adam.cpp, or None."""
    if (compiler := cpp_compiler()) is None:
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cpp"), f"{folder}/host_adam.so"
            subprocess.run(
                [compiler, *_FLAGS.split(), source, "-o", library], check=True, capture_output=True
            )
            function = ctypes.CDLL(library).adam
    except (OSError, subprocess.CalledProcessError):
        return None
    function.argtypes = [ctypes.c_int64, *[ctypes.c_void_p] * 6, *[ctypes.c_uint32] * 3, ctypes.c_void_p]
    function.restype = None
    return function


def _serves(adam: Any, job: KernelUpdate, low: LowPrecision, table: Table) -> bool:
    is_known = type(adam).formula is Adam.formula and adam.variant in ("torch", "paddle")
    is_small = job.storage.kind == "half" and all(own[0].dtype == torch.bfloat16 for own in table.columns)
    return (
        is_known
        and is_small
        and low.rounding != "nearest"
        and job.gate is None
        and table.device.type == "cpu"
    )


def _settings(adam: Any, job: KernelUpdate) -> Any:
    (beta1, beta2), lr, count = adam.betas, float(job.lr), int(job.count)
    decays = (0, lr * job.weight_decay) if adam.decoupled else (job.weight_decay, 0)
    shares = beta1, 1 - beta1, beta2, 1 - beta2
    corrected = lr / (1 - beta1**count), (1 - beta2**count) ** 0.5
    return (ctypes.c_float * 10)(float(job.gradients.multiplier), *decays, *shares, adam.eps, *corrected)


def update(adam: Any, job: KernelUpdate, low: LowPrecision, table: Table, draws: QuickDraws) -> Table:
    """Update the rows that the loop serves, and return the others. A row's tensors are dense and laid out alike."""
    rows = dict(zip(table.weights, table.rows(), strict=True))
    large = (
        [w for w, row in rows.items() if row[0].numel() >= _LEAST] if _serves(adam, job, low, table) else []
    )
    if not large or loop() is None:
        return table
    offsets, settings, calls = draws.offsets(low.key, low.sites, table.device), _settings(adam, job), []
    hashes, factors = offsets.values.tolist(), offsets.factors.tolist()
    for weight in large:
        row, done = rows.pop(weight), 0
        for entries, page in draws.pages(offsets, Span(weight, 0, row[0].numel())):
            starts = [*(tensor.data_ptr() + 2 * done for tensor in row), None][:5]
            calls.append((len(entries), *starts, entries.data_ptr(), hashes[page], *factors, settings))
            done += len(entries)
        torch.autograd.graph.increment_version(row[1:])
    if torch.get_num_threads() == 1:
        for call in calls:
            loop()(*call)
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(loop(), *zip(*calls, strict=True)))
    return Table(list(rows), columns(rows.values()))
