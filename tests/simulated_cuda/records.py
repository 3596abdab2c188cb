"""What the simulated device has been asked to do."""

import contextlib
import sys
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

memory = torch.ops.simulated_cuda.memory.default
_open = []


class Event(NamedTuple):
    kind: str
    """`launch`, `upload` (a copy from the host that does not block) or `wait` (the host waits for the device)."""
    operator: str
    nbytes: int
    """What a launch reads plus what it writes."""
    dtypes: tuple
    caller: str
    """The innermost line of ampbridge on the stack, if there is one."""


@dataclass(eq=False)
class Record:
    events: list = field(default_factory=list)
    held: int = 0
    """The bytes allocated at the end, over those at the start."""
    peak: int = 0
    """The most bytes allocated at once, over those at the start."""

    @property
    def launches(self):
        return [event for event in self.events if event.kind == "launch"]

    @property
    def waits(self):
        return [event for event in self.events if event.kind == "wait"]

    @property
    def bytes_moved(self):
        return sum(event.nbytes for event in self.events)

    def __str__(self):
        return "\n".join(f"{e.kind:7}{e.operator:28}{e.nbytes:>11}  {e.caller}" for e in self.events)


def allocated():
    """The bytes that tensors on the device hold now."""
    return memory(False)[0]


@contextlib.contextmanager
def recorded():
    """Yield a `Record` of what any thread does on the device inside the block."""
    record, (start, _) = Record(), memory(True)
    _open.append(record)
    try:
        yield record
    finally:
        _open.remove(record)
        record.held, record.peak = (count - start for count in memory(False))


def is_recording():
    return bool(_open)


def note(kind, operator, nbytes=0, dtypes=()):
    frame = sys._getframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith("ampbridge"):
        frame = frame.f_back
    caller = "" if frame is None else f"{frame.f_globals['__name__']}:{frame.f_lineno}"
    for record in _open:
        record.events.append(Event(kind, operator, nbytes, dtypes, caller))
