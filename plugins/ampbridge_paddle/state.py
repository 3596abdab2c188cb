"""State that lasts from step to step: an eager tensor, or a persistable variable in a program's scope."""

from typing import Any

import numpy as np
import paddle

from ampbridge import AmpError
from ampbridge.backend import FORMATS, HALF_TYPES, Array, Cell, Shape, Tensor
from ampbridge_paddle.kernels import numpy_kernels
from ampbridge_paddle.private import eager, ir, places
from ampbridge_paddle.private import primitives as p


def to_numpy(tensor: Tensor) -> Array:
    """Copy a tensor to NumPy. Half dtypes come as float32."""
    return _widened(np.asarray(tensor.numpy()), p.dtype_of(tensor))


def _widened(array: Array, dtype: str) -> Array:
    """Convert an array that Paddle gave for a tensor of this dtype. bfloat16 arrives as raw uint16."""
    return array.view(FORMATS[dtype].dtype).astype(np.float32) if dtype in HALF_TYPES else array


class TensorCell(Cell):
    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        # A PIR value does not keep its program alive.
        self._program = None if p.is_eager(tensor) else ir.program_of(tensor)

    @property
    def tensor(self) -> Tensor:
        return self._tensor

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> str:
        return p.dtype_of(self.tensor)

    def read(self) -> Tensor:
        value = eager.detached(self.tensor) if paddle.in_dynamic_mode() else p.viewable(p.local(self.tensor))
        return p.cast(value, "float32") if p.dtype_of(value) in HALF_TYPES else value

    def write(self, value: Tensor) -> None:
        if self.dtype in HALF_TYPES:
            value = p.to_half(p.cast(value, "float32"), self.dtype)
        p.assign(p.local(self.tensor), value)

    def numpy(self) -> Array:
        if self._program is None:
            return to_numpy(self.tensor)
        return _widened(np.array(self._scope_value()), self.dtype).reshape(self.shape)

    def load(self, value: Array) -> None:
        tensor, dtype = self.tensor, p.dtype_of(self.tensor)
        if numpy_kernels.is_viewable(tensor) and np.shape(value) == self.shape:
            numpy_kernels.view(tensor).reshape(self.shape)[...] = value
            return
        if dtype in HALF_TYPES:
            with np.errstate(over="ignore"):
                value = np.asarray(value, np.float32).astype(FORMATS[dtype].dtype, order="C")
            value = value.view(np.uint16) if dtype == "bfloat16" else value
        else:
            value = np.asarray(value, dtype, order="C")
        if self._program is None:
            p.assign(tensor, eager.from_array(value, places.of(tensor)))
        else:
            self._scope_value()
            ir.set_scope_array(tensor.name, value)

    def _scope_value(self) -> Any:
        held = ir.scope_array(self.tensor.name)
        if held is None:
            raise AmpError(
                f"The current scope holds no value for {self.tensor.name!r}. Make MixedPrecision, then run "
                "the startup program, and call this under the same paddle.static.scope_guard."
            )
        return held


class ProgramCell(TensorCell):
    """The run's own state in a program. A clone for testing of a legacy program does not write to it."""

    def write(self, value: Tensor) -> None:
        with ir.optimizer_role():
            super().write(value)


class ParameterCell(TensorCell):
    """A parameter, which has this `dtype` once the run is installed. Only a frozen one may stay half."""

    def __init__(self, tensor: Tensor, dtype: str) -> None:
        super().__init__(tensor)
        self._dtype = dtype

    @property
    def dtype(self) -> str:
        return self._dtype


class BufferCell(TensorCell):
    """An eager buffer, looked up on each use because a forward pass may bind a new tensor to its name."""

    def __init__(self, layer: Any, name: str) -> None:
        self._layer, self._name = layer, name
        super().__init__(eager.own_buffers(layer)[name])
        self._dtype = p.dtype_of(self._tensor)

    @property
    def tensor(self) -> Tensor:
        bound = eager.own_buffers(self._layer).get(self._name)
        if p.is_eager(bound):
            self._tensor = bound
        return self._tensor

    def keep_type(self) -> None:
        """Restore the buffer's dtype. One that the forward pass has bound anew has the compute dtype."""
        if self.dtype != self._dtype:
            eager.rebind_buffer(self._layer, self._name, p.cast(self.tensor, self._dtype))
