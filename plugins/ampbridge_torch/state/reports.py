"""The tensors in a report, which raise the run's deferred errors when the host reads them."""

from collections.abc import Callable
from typing import Any

import torch

from ampbridge_torch.private.tensors import plain_results


def _after_check(name: str) -> Callable[..., Any]:
    def read(self: "Watched", *args: Any, **kwargs: Any) -> Any:
        self.on_read()
        return getattr(self.as_subclass(torch.Tensor), name)(*args, **kwargs)

    return read


class Watched(torch.Tensor):
    """A report's field: an ordinary tensor, except that reading its value raises the run's recorded errors."""

    __torch_function__ = plain_results
    on_read: Callable[[], None]


_READS = (
    "__array__ __bool__ __deepcopy__ __float__ __format__ __int__ __reduce_ex__ __repr__ item numpy tolist"
)
for _name in _READS.split():
    setattr(Watched, _name, _after_check(_name))


def watched(tensor: torch.Tensor, on_read: Callable[[], None]) -> torch.Tensor:
    field = tensor.as_subclass(Watched)
    field.on_read = on_read
    return field
