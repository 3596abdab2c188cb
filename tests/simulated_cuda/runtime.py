"""The functions of `torch.cuda` that would ask the driver."""

import contextlib
import types

import torch

from simulated_cuda import records

NAME = "Simulated CUDA device"


def _as_tensor(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copy_storages_as_tensors():
    """A CPU build cannot make a storage on CUDA by itself, which `copy.deepcopy` and `torch.load` ask for."""
    torch.UntypedStorage.clone = lambda self: _as_tensor(self).clone().untyped_storage()
    torch.UntypedStorage.to = lambda self, *, device, **_: _as_tensor(self).to(device).untyped_storage()


def install():
    """The CPU's generator is the device's too, so there is no second state to seed or to save."""
    properties = types.SimpleNamespace(
        name=NAME, major=8, minor=0, total_memory=2**34, multi_processor_count=1
    )
    properties.memory_clock_rate, properties.memory_bus_width = 10**6, 4096  # transformers asks.
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: (properties.major, properties.minor),
        "get_device_properties": lambda device=None: properties,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: records.note("wait", "synchronize"),
        "memory_allocated": lambda device=None: records.allocated(),
        "max_memory_allocated": lambda device=None: records.memory(False)[1],
        "reset_peak_memory_stats": lambda device=None: records.memory(True),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "_exchange_device": lambda index: 0,
        "_maybe_exchange_device": lambda index: 0,
    }
    for name in ("_lazy_init", "set_device", "manual_seed", "manual_seed_all"):
        functions[name] = lambda *args: None  # Dynamo wants a function of its own for each name.
    for name, function in functions.items():
        setattr(torch.cuda, name, function)
    torch.cuda.stream = lambda stream: contextlib.nullcontext()
    _copy_storages_as_tensors()
