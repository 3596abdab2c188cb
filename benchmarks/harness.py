"""Timing for `make bench`. Contenders take turns, so that a slow moment on the machine hits all alike."""

import ctypes
import gc
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ampbridge import MixedPrecision
from ampbridge.backend import Array


def _nothing() -> None:
    pass


@dataclass
class Contender:
    run: Callable[[], object]
    """What is timed. It must wait for the device."""
    prepare: Callable[[], object] = _nothing
    """Untimed, before each run: such as putting fresh gradients in place."""


@dataclass
class Row:
    """One ratio, ours over theirs. Below 1, ampbridge takes less."""

    what: str
    beside: str
    ours: Sequence[float]
    theirs: Sequence[float]
    target: float | None = None
    """The largest ratio that is aimed at."""
    unit: str = "ms"
    ratio: float = field(init=False)

    def __post_init__(self) -> None:
        self.ratio = statistics.median(self.ours) / statistics.median(self.theirs)


def interleaved(
    contenders: Mapping[str, Contender],
    rounds: int,
    warm_up: int = 2,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Each contender's times in milliseconds. All run equally often, and who goes first rotates."""
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(warm_up + rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            contenders[name].prepare()
            began = clock()
            contenders[name].run()
            times[name].append(1000 * (clock() - began))
    return {name: found[warm_up:] for name, found in times.items()}


def resident(field: str) -> int:
    """A figure of this process's memory in bytes, such as `VmRSS`. What is freed but still resident is let go first."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_of(work: Callable[[], object]) -> int:
    """How many bytes `work` adds to the resident memory at its peak. Only Linux can reset the peak."""
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return max(resident("VmHWM") - before, 0)


def load_memory(what: str, amp: MixedPrecision) -> list[Row]:
    """How far `load` raises the resident memory, beside the checkpoint's size."""
    if not Path("/proc/self/clear_refs").exists():
        return []
    with tempfile.TemporaryDirectory() as folder:
        amp.save(path := Path(folder, "state.safetensors"))
        growth, size = peak_of(lambda: amp.load(path)) / 2**20, path.stat().st_size / 2**20
    return [Row(what, "the checkpoint", [round(growth / size, 2) * size], [size], 1, "MiB")]


def bert_shapes(width: int, layers: int, vocabulary: int) -> list[tuple[int, ...]]:
    """BERT-base is (768, 12, 30522): 109M parameters in 194 tensors. (768, 2, 8000) has 21M in 34."""
    square, vector = (width, width), (width,)
    layer = [*(square, vector) * 4, (4 * width, width), (4 * width,), (width, 4 * width), *(vector,) * 5]
    return [(vocabulary, width), (512, width), *layer * layers]


def random_arrays(shapes: Sequence[tuple[int, ...]], size: float, seed: int) -> list[Array]:
    """Values that float16 and bfloat16 both hold, so that every level sees the same gradients."""
    rng = np.random.default_rng(seed)
    return [
        rng.integers(-64, 65, shape, np.int8).astype(np.float32) * np.float32(size / 64) for shape in shapes
    ]


def require_same_weights(
    what: str, start: Sequence[Array], ours: Sequence[Array], theirs: Sequence[Array], share: float = 0.01
) -> None:
    """A fast update that does other work proves nothing: the gap must be a small share of the way moved."""

    def distance(a: Sequence[Array], b: Sequence[Array]) -> float:
        return float(np.sqrt(sum(float(np.square(x - y).sum()) for x, y in zip(a, b, strict=True))))

    gap, moved = distance(ours, theirs), distance(start, theirs)
    if not gap < share * moved:
        raise SystemExit(f"{what}: the weights end {gap:.3g} apart, having moved {moved:.3g}.")
