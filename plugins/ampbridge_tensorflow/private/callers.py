"""Recognising the library code that an operation is called from."""

import functools
import re
import sys
from types import FrameType

_NEEDS_FLOAT32 = re.compile(
    r"tensorflow\.python\.ops\.(linalg\.linalg_impl|linalg_ops|image_ops_impl|signal\.)"
    r"|keras\.src\.backend\.tensorflow\.(ops\.)?(linalg|image)"
    r"|(tf_)?keras\.src\.(losses|metrics|layers\.preprocessing)"
)
_LIBRARY = re.compile(
    r"tensorflow\.|(tf_)?keras\.src\.(backend|ops|utils)|ampbridge_tensorflow\.autocast\.(?!layers)"
)


@functools.cache
def _verdict(module: str) -> bool | None:
    if _NEEDS_FLOAT32.match(module):
        return True
    return None if _LIBRARY.match(module) or module.startswith(__package__) else False


def is_numerical_routine() -> bool:
    """Whether the caller is inside a linear algebra, image or signal routine, a loss or a preprocessing layer.

    Functions such as `tf.linalg.expm` are written in Python, and their inner products are no layer's: in half
    precision they overflow, or lose the answer. The stack shows them however they were imported. The search
    ends at the user's code, or at a layer.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        verdict = _verdict(str(frame.f_globals.get("__name__")))
        if verdict is not None:
            return verdict and frame.f_code.co_name != "jvp"  # That one runs the function that it is given.
        frame = frame.f_back
    return False


def is_delaying_an_input() -> bool:
    """Whether the caller is where `tf.recompute_grad` adds a 0 to an input, so that a graph waits for the gradient."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _verdict(module := str(frame.f_globals.get("__name__"))) is None:
        if module == "tensorflow.python.ops.custom_gradient":
            return frame.f_code.co_name == "<lambda>"
        frame = frame.f_back
    return False
