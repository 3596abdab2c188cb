"""What a tensor reads as inside an autocast block: its dtype, and for a parameter its working copy."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, Self

import paddle

from ampbridge.backend import HALF_TYPES, Casting, Tensor
from ampbridge_paddle.autocast import kept, regions
from ampbridge_paddle.autocast.arguments import NO_TENSORS
from ampbridge_paddle.autocast.origins import Origins, View
from ampbridge_paddle.autocast.rounding import hookable, rounded
from ampbridge_paddle.autocast.weights import WeightTags, WorkingCopies, take_view
from ampbridge_paddle.model import Models, identity
from ampbridge_paddle.private import operators
from ampbridge_paddle.private import primitives as p

_TENSOR, _FLOAT32 = paddle.Tensor, operators.DTYPES["float32"]


class Operands:
    """The part of an autocast context that prepares an operator's operands."""

    def __init__(self, casting: Casting, models: Models, parent: Self | None) -> None:
        self.run_casting, self.models = casting, models
        self.compute_dtype = "float64" if casting.exact else "float32"
        self.region: regions.Region = parent.region if parent else regions.Region(casting)
        """The run's casting, or that of the model's innermost `paddle.amp.auto_cast` block."""
        self.in_backward = False
        self.tags: WeightTags = parent.tags if parent else WeightTags()
        self.origins: Origins = parent.origins if parent else Origins(models.is_parameter)
        self.keeper: kept.Keeper = parent.keeper if parent else kept.Keeper()
        self._copies = WorkingCopies(models, self.compute_dtype, self.tags, self.origins)
        self.substitutes: Mapping[object, Tensor] = {}
        """What some parameters read as for the moment, by their `identity`."""
        self._converted: Container[str] = HALF_TYPES
        """The dtypes in which an activation does not travel."""

    @property
    def casting(self) -> Casting:
        return self.region.casting

    def before_write(self, target: Tensor) -> None:
        self.origins.before_write(target)
        self.keeper.before_write(target)

    def drop_copies(self) -> None:
        """Forget all that was computed from the parameters, which may have changed."""
        self._copies.cache.clear()
        self.origins.forget()

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor if p.dtype_of(tensor) == "float64" else p.cast(tensor, self.compute_dtype)

    def held(self, tensor: Tensor) -> Tensor:
        """Return an activation in the dtype that it travels in."""
        return self.widen(tensor)

    def is_weight(self, tensor: Tensor) -> bool:
        return self.tags.of(tensor) is not None or self.models.is_parameter(tensor)

    def operand(self, tensor: Tensor) -> Tensor:
        """Return a tensor in the compute dtype, and rounded if it is a parameter that O2 keeps in half."""
        tensor = p.local(tensor)
        if not p.is_floating(tensor):
            is_narrow = self.casting.exact and p.is_dense(tensor) and p.dtype_of(tensor) == "complex64"
            return p.cast(tensor, "complex128") if is_narrow else tensor
        if self.models.is_parameter(tensor):
            if self.substitutes and identity(tensor) in self.substitutes:
                return self.substitutes[identity(tensor)]
            # A recomputed block has a backward pass of its own, which frees the graph of any copy that it uses.
            return self._copies.of(tensor, self.casting, keep=not self.in_backward)
        view = self.origins.view_of(tensor)
        if view is not None and view.stamp != self._stamp(view.parameter):
            return self._current(tensor, view)
        held = self.held(tensor)
        return held if held is tensor else self.tags.tag(held, self.tags.of(tensor))

    def wide_operand(self, tensor: Tensor) -> Tensor:
        """Return `operand`, and in the compute dtype even where activations travel in a half one."""
        held = self.operand(tensor)
        wide = self.widen(held) if p.is_floating(held) else held
        return held if wide is held else self.tags.tag(wide, self.tags.of(held))

    def _read_as_they_are(self, values: Iterable[Any], parameters: Container[int] = ()) -> bool:
        """Return whether eager arguments need no conversion, and an operator's results no note of their origin.

        `parameters` has the ids of those that may be among them.
        """
        for value in values:
            kind = type(value)
            if kind in NO_TENSORS:
                continue
            if kind is list or kind is tuple:
                if not self._read_as_they_are(value, parameters):
                    return False
                continue
            # A weight's tag and a parameter's mark are attributes.
            is_activation = kind is _TENSOR and not value.__dict__ and id(value) not in self.origins.noted
            if not (is_activation or id(value) in parameters):
                return False
            if (dtype := value.dtype) is not _FLOAT32 and operators.type_name(dtype) in self._converted:
                return False
        return True

    def _stamp(self, parameter: Tensor) -> object:
        return self._copies.stamp(parameter, self.casting)

    def _current(self, tensor: Tensor, view: View) -> Tensor:
        """Return a view as of what its parameter reads as now. `data` always reads as the master."""
        is_data, is_alias = any(step.call.name == "data" for step in view.steps), view.stamp is None
        if is_data:
            return self.widen(tensor if is_alias else view.taken_of(view.parameter, take_view))
        if is_alias:  # It may have become a leaf with a gradient of its own.
            dtype = self._copies.dtype_of(view.parameter, self.casting)
            is_wide = dtype == "float32" and not self.casting.exact
            return self.tags.tag(tensor if is_wide else rounded(tensor, dtype, self.compute_dtype), dtype)
        copy = self.operand(view.parameter)
        return self.tags.tag(view.taken_of(copy, take_view), self.tags.of(copy) or "float32")

    def _round(self, tensor: Tensor, round_gradient: bool = True) -> Tensor:
        return rounded(tensor, self.casting.dtype, self.compute_dtype, round_gradient)

    def round_result(self, tensor: Tensor, before_gradient: Callable[[], None] | None = None) -> Tensor:
        return hookable(rounded(tensor, self.casting.dtype, self.compute_dtype, True, before_gradient))

    def round_operand(self, tensor: Tensor) -> Tensor:
        if self.casting.exact:
            return self._round(tensor, round_gradient=self.is_weight(tensor))
        return tensor if self.tags.of(tensor) == self.casting.dtype else self._round(tensor)
