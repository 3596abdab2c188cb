"""How a framework holds its stock layers' tensors, in terms that all frameworks share.

It is plain data, so checkpoints and recordings carry it and can be read without their framework.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ampbridge.spec.ops import Array, Shape


@dataclass(frozen=True)
class Piece:
    """One tensor of one layer, and where it lies in the framework's tensor.

    The common layout is (in, out) for a linear weight, (out, in / groups, *window) for a convolution's,
    (in, out / groups, *window) for a transposed one's, and a vector for biases and for a norm's tensors.
    Attention is four linear layers: query, key, value and output.
    """

    layer: str
    """A dotted name."""
    kind: str
    """linear, conv, conv_transpose, embedding, layer_norm, batch_norm, ...; `other` if it is not stock."""
    role: str
    """weight, bias, mean or variance; in an `other` layer, the attribute's name."""
    source: str
    """The `Weight.name` or `Buffer.name` that holds it. A tied weight is the source of several pieces."""
    view: Shape
    """The shape that its share of the source is given first."""
    axes: tuple[int, ...] | None = None
    """The order that the view's axes are then put in."""
    part: int = 0
    parts: int = 1
    """Its share is this one of so many equal runs of the source's elements, as in a packed projection."""
    settings: Mapping[str, float | str | bool] = field(default_factory=dict)
    """The layer's settings that change results, by common names such as `epsilon`."""

    @property
    def shape(self) -> Shape:
        """In the common layout."""
        return self.view if self.axes is None else tuple(self.view[axis] for axis in self.axes)

    def view_of(self, source: Array) -> Array:
        """The piece in the common layout. Of a C-contiguous source it is a view, and can be written to."""
        share = np.reshape(source, (self.parts, *self.view))[self.part, ...]
        return share if self.axes is None else share.transpose(self.axes)
