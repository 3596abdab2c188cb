"""A process group that takes only the device's tensors, as NCCL does, and what FSDP2 asks of the device.

gloo carries the values. Every group must span all the processes.
"""

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

_OPERATORS = ["allreduce_", "allgather_", "broadcast_", "_allgather_base_", "_reduce_scatter_base_"]
_OPERATORS += ["allgather_into_tensor_coalesced_", "scatter_"]
_across = torch.ops.simulated_cuda.across.default
_library = torch.library.Library("c10d", "IMPL")


class _InOrder:
    """A stream or an event. All work is done by the time that its call returns, so none has to wait."""

    def __init__(self, *args, **kwargs):
        pass

    def record_event(self, *args):
        return self

    record = wait = wait_event = wait_stream = synchronize = record_event


def _kernel(operator, host_group):
    position = [argument.name for argument in operator._schema.arguments].index("process_group")

    def run(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            lowered = list(tree_map_only(torch.Tensor, _across, args))
            lowered[position] = host_group.boxed()
            result = operator(*lowered, **kwargs)
            work = result[-1] if isinstance(result, tuple) else result
            dist.Work.unbox(work).wait()
            return (args[0], work) if isinstance(result, tuple) else work

    return run


def init_process_group(**settings):
    """As `torch.distributed.init_process_group("nccl")`. A CPU tensor then has no backend."""
    dist.init_process_group("cuda:gloo", **settings)
    host_group = dist.new_group(backend="gloo")
    for name in _OPERATORS:
        _library.impl(name, _kernel(getattr(torch.ops.c10d, name).default, host_group), "CUDA")
    stream = _InOrder()
    torch.cuda.Stream = torch.cuda.Event = _InOrder
    torch.cuda.current_stream = lambda device=None: stream
    # FSDP2 frees whole parameters by resizing their storage, which a CPU build cannot do on CUDA.
    resize = torch.UntypedStorage.resize_
    torch.UntypedStorage.resize_ = lambda self, size: self if self.is_cuda else resize(self, size)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # Nor has it DDP's timer for CUDA.
