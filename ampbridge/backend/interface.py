"""What the step needs from a framework, composed of one small base for each job."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from ampbridge.backend.autodiff import Autodiff
from ampbridge.backend.builtin_layers import Description
from ampbridge.backend.execution import Execution
from ampbridge.backend.kernels import FastPaths
from ampbridge.backend.layout import Piece
from ampbridge.backend.model import ModelAccess
from ampbridge.backend.replicas import Replicas
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Array


class Layout(ModelAccess):
    """The models' layers in terms that all frameworks share, for moving weights and comparing runs."""

    def pieces(self) -> Sequence[Piece]:
        """Return every weight and floating buffer in the common layout, by layer, in the model's order."""
        return Description(self.weights, self.buffers(), lambda tensor: None).pieces()

    def capture(self, keep: Callable[[str, Array], None]) -> AbstractContextManager[None]:
        """Return a context in which each built-in layer's eager output goes to `keep`.

        `keep` takes the layer's `Piece.layer`, and the output with its channels first.
        """
        raise SettingError("This backend cannot record the outputs of layers.")


class Backend(Layout, ModelAccess, Autodiff, Execution, FastPaths):
    """One run's view of its models. Making one only inspects them, and `install` is the first change.

    A backend supplies tensors, gradients and casting, and never decides when to skip or rescale. Methods
    marked "Traced" run eagerly or while a graph is built, and must not wait for the device. Those marked
    "Host" run between steps. In a v1 graph or a Paddle program they use the default session or scope.
    """

    replicas: Replicas | None = None
    """The distributed engine that the models are wrapped in, if there is more than one replica."""
