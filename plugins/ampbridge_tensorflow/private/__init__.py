"""Every use of TensorFlow's and Keras's private API, one module for each subject.

The tests in tests/plugins/tensorflow/private notice when any of it changes.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Function: TypeAlias = Callable[..., Any]
Target: TypeAlias = tuple[Any, str]
"""An attribute of a module or a class, as its owner and its name."""
