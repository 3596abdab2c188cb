"""What the step needs from a framework, composed of one small base for each job."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from ampbridge.backend.autodiff import Autodiff
from ampbridge.backend.builtin_layers import Description
from ampbridge.backend.dropout import SeededDropout
from ampbridge.backend.execution import Execution
from ampbridge.backend.kernels import FastPaths
from ampbridge.backend.layout import Piece
from ampbridge.backend.low_precision import Rounding
from ampbridge.backend.model import ModelAccess
from ampbridge.backend.probing import Probe
from ampbridge.backend.replicas import Replicas
from ampbridge.spec.errors import SettingError
from ampbridge.spec.ops import Array, Tensor
from ampbridge.spec.policy import Policy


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

    def tensor_of(self, array: Array) -> Tensor:
        """Host. Return a copy of `array`, of the same type, as a tensor on the models' device."""
        vector = self.ops.constant(array.ravel().tolist(), array.dtype.name)
        return self.ops.unpack(vector, [array.shape])[0]

    def evaluating(self) -> AbstractContextManager[None]:
        """Host. Return a context in which a plain call of the models is one for inference, with dropout off."""
        return nullcontext()

    def call_model(self, model: Any, args: Sequence[Tensor], keywords: Mapping[str, Tensor]) -> Any:
        """Return what `model` gives for `args` and `keywords`, which are in the form that a torch model takes."""
        return model(*args, **keywords)

    def layer_text(self, layer: object) -> str:
        """Return the class of a `layer` that has no weights, with its settings as the framework names them."""
        return type(layer).__name__


class Probing:
    """What `amp.diagnose` needs. With these defaults it sees only the loss and the weights' gradients."""

    def require_diagnosable(self) -> None:
        """Host. Raise an AmpError if this process cannot run the models by itself, as with sharded weights."""

    def trial(self, policy: Policy | None, probe: Probe) -> "AbstractContextManager[Backend]":
        """Host. Return a context for one eager pass over the models. It leaves no hook or wrapper behind.

        Args:
            policy: The policy to try, or None if the run's own says the same of each layer and weight.
            probe: Is told of each layer's call in that pass.

        Returns:
            A context that yields the backend whose `run_forward` and `backward` follow `policy`, as those of a
            new run would. That may be this one.

        Raises:
            SettingError: If these models cannot be trained under `policy`.
        """
        if policy is not None and policy.deny_layers:
            raise SettingError("This backend cannot try deny_layers.")
        return nullcontext(cast(Backend, self))

    def save_generators(self) -> Callable[[], None]:
        """Host. Return a function that puts the framework's random generators back as they are now."""
        return lambda: None

    def set_gradients_aside(self) -> Callable[[], None]:
        """Host. Return a function that gives the weights back the gradients that they hold now, for `check_port`."""
        return lambda: None

    def values_of(self, value: object) -> Array | None:
        """Host. Return the elements of `value` if it is a dense tensor, with half types as float32, or else None."""
        return None


class Backend(Layout, Probing, SeededDropout, Rounding, ModelAccess, Autodiff, Execution, FastPaths):
    """One run's view of its models. Making one only inspects them, and `install` is the first change.

    A backend supplies tensors, gradients and casting, and never decides when to skip or rescale. Methods
    marked "Traced" run eagerly or while a graph is built, and must not wait for the device. Those marked
    "Host" run between steps. In a v1 graph or a Paddle program they use the default session or scope.
    """

    replicas: Replicas | None = None
    """The distributed engine that the models are wrapped in, if there is more than one replica."""
