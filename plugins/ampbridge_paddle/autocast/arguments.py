"""Converting the arguments and the results of an intercepted call."""

from collections.abc import Callable
from typing import Any

from ampbridge.backend import Tensor
from ampbridge_paddle.private import operators
from ampbridge_paddle.private import primitives as p

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Function = Callable[..., Any]
NO_TENSORS = frozenset([int, float, bool, str, slice, type(None), operators.DTYPE_CLASS])


def map_arguments(
    over: Function, convert: Callable[[Tensor], Tensor], args: Arguments, kwargs: Keywords
) -> tuple[Arguments, Keywords]:
    """Return `over(convert, (args, kwargs))`, without looking into what surely holds no tensor."""
    return (
        tuple([value if type(value) in NO_TENSORS else over(convert, value) for value in args]),
        {key: value if type(value) in NO_TENSORS else over(convert, value) for key, value in kwargs.items()},
    )


def map_outputs(convert: Callable[[Tensor], Tensor], result: Any) -> Any:
    """Convert an operator's first output, and a recurrent operator's final states. The rest is scratch."""
    if not isinstance(result, tuple):
        return p.map_floating(convert, result)
    is_recurrent = len(result) == 3 and isinstance(result[2], list) and p.is_tensor(result[1])
    rest = (result[1], p.map_floating(convert, result[2])) if is_recurrent else result[1:]
    return p.map_floating(convert, result[0]), *rest


def gathers(name: str, args: Arguments) -> bool:
    """Return whether a call is indexing that copies rows, as an embedding does, instead of making a view."""
    if name != "__getitem__":
        return False
    parts = args[1] if isinstance(args[1], tuple) else (args[1],)
    return any(p.is_tensor(part) or isinstance(part, list) for part in parts)
