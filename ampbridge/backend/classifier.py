"""Deciding what each layer and parameter is. A plugin lists them as plain records, and decides nothing."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ampbridge.backend.state import Cell, Weight, WeightSettings
from ampbridge.spec.casting import Verdict, nested
from ampbridge.spec.errors import SettingError
from ampbridge.spec.formats import HALF_TYPES
from ampbridge.spec.policy import Policy

_NORM = re.compile(r"(?<!Spectral)(?<!Weight)Norm(alization)?(\d[dD])?$")

HalfStorage: TypeAlias = Literal["refused", "widened", "kept", "preferred"]
"""What a backend does with half parameters.

refused: it cannot train them.
widened: it converts the trainable ones to float32 for as long as the run lasts.
kept: it trains them as they are, beside separate master weights if the policy has those.
preferred: as `kept`, and in a run without master weights it also converts float32 parameters to half.
"""


def is_norm(layer_type: type) -> bool:
    """Tell whether a class is a normalisation layer, by its name and those of its bases.

    So a library's own `LlamaRMSNorm` counts. `ConvNormActivation` does not, and neither do `SpectralNorm`
    and `WeightNorm`, which normalise another layer's weight.

    Args:
        layer_type: The layer's class.

    Returns:
        Whether its weights stay in float32 at O2.
    """
    return any(_NORM.search(base.__name__) for base in layer_type.__mro__)


@dataclass(frozen=True, eq=False)
class LayerRecord:
    """One layer of the models.

    Args:
        paths: Each dotted name that leads to it, in the model's order. A shared layer has several.
        layer_type: Its class.
        aliases: Other names by which `allow_layers` and `deny_layers` may select it, such as Keras's.
        keeps_float32: Whether the model asks for it to run in float32. It is then denied, unless the policy
            lists it.
        layer: The framework's own object. By it, a layer that gets another name keeps its place in the lists.
    """

    paths: Sequence[str]
    layer_type: type
    aliases: Sequence[str] = ()
    keeps_float32: bool = False
    layer: object = None


@dataclass(frozen=True)
class ParameterRecord:
    """One floating-point parameter, as the user handed it over.

    Args:
        name: Its dotted name.
        layer: The layer that holds it.
        dtype: The name of its type.
        trainable: Whether the run trains it.
        settings: Its own learning rate, penalty and constraint.
    """

    name: str
    layer: LayerRecord
    dtype: str
    trainable: bool
    settings: WeightSettings = WeightSettings()  # noqa: RUF009 - it is immutable


@dataclass(frozen=True)
class WeightPlan:
    """How one parameter is to be held.

    Args:
        parameter: The parameter.
        dtype: The type to store it in while the run lasts.
        needs_master: Whether it needs a separate float32 master weight.
        half: Whether the forward pass sees it rounded.
        norm_or_bias: Whether it belongs to a normalisation layer, or is a bias.
        verdict: What the policy's lists say of its layer.
    """

    parameter: ParameterRecord
    dtype: str
    needs_master: bool
    half: bool
    norm_or_bias: bool
    verdict: Verdict = None

    def weight(self, stored: Cell, master: Cell | None = None) -> Weight:
        """Return the weight, given the parameter's cell `stored`, and a `master` if it needs one."""
        name, trainable, settings = self.parameter.name, self.parameter.trainable, self.parameter.settings
        return Weight(name, stored, master, self.half, trainable, self.norm_or_bias, settings, self.verdict)


class Classifier:
    """Applies a policy to the layers and parameters of a run's models.

    Args:
        layers: Every layer, the models themselves included.
        policy: The run's policy.
        half_storage: What the backend does with half parameters.
        earlier: The classifier from before the models changed. A listed layer may then be gone.

    Raises:
        SettingError: If the policy lists a layer that the models do not have.
    """

    def __init__(
        self,
        layers: Sequence[LayerRecord],
        policy: Policy,
        half_storage: HalfStorage,
        *,
        earlier: "Classifier | None" = None,
    ) -> None:
        self._policy, self._casting, self._half_storage = policy, policy.casting, half_storage
        self._layers = layers
        names = {path: {path} for layer in layers for own in layer.paths for path in ancestry(own)[::-1]}
        for layer in layers:
            for path in layer.paths:
                names[path] |= {*layer.paths, *layer.aliases}
        if earlier is None:
            self._casting.check_layers([*names, *(alias for layer in layers for alias in layer.aliases)])
        self._listed = {path: self._casting.verdict(known_as) for path, known_as in names.items()}
        self._known: dict[int, tuple[object, Verdict]] = {}
        for layer in (layer for layer in layers if layer.layer is not None):
            if earlier is not None and id(layer.layer) in earlier._known:
                self._listed |= dict.fromkeys(layer.paths, earlier._known[id(layer.layer)][1])
            self._known[id(layer.layer)] = layer.layer, self._listed[layer.paths[0]]
        for path in (path for layer in layers if layer.keeps_float32 for path in layer.paths):
            self._listed[path] = "allow" if self._listed[path] == "allow" else "deny"

    def under(self, policy: Policy) -> "Classifier":
        """Return the classifier of the same layers for another `policy`, which `amp.diagnose` tries."""
        return Classifier(self._layers, policy, self._half_storage)

    def verdict(self, layer: LayerRecord) -> Verdict:
        """Return what the policy's lists say of `layer`, or else of the nearest listed layer around it.

        A shared layer that is not listed itself follows the last place where it appears.
        """
        return functools.reduce(nested, map(self._listed.get, ancestry(layer.paths[-1])[::-1]), None)

    def plan(self, parameter: ParameterRecord) -> WeightPlan:
        """Return how `parameter` is to be held, or refuse its type with a SettingError."""
        policy, dtype, storage = self._policy, parameter.dtype, self._half_storage
        may_be_half = dtype in HALF_TYPES and storage != "refused"
        norm = is_norm(parameter.layer.layer_type)
        norm_or_bias = norm or "bias" in parameter.name.rpartition(".")[2]
        if may_be_half and not parameter.trainable:  # The base under adapters: it is used as it is.
            half = self._casting.half_weights and dtype == policy.dtype
            return WeightPlan(parameter, dtype, False, half, norm_or_bias, self.verdict(parameter.layer))
        if dtype != "float32" and not (may_be_half and self._casting.half_weights and dtype == policy.dtype):
            cure = f"use Policy({dtype!r}, level='O2'), or " if may_be_half else ""
            raise SettingError(
                f"The weight {parameter.name!r} is {dtype}, which {policy.dtype} at {policy.level} cannot "
                f"train: {cure}convert the model to float32."
                + " A weight that the run never trains may be half."
                * may_be_half
            )
        half = may_be_half or self._casting.rounds_weight(in_norm=norm, layer=self.verdict(parameter.layer))
        if storage == "widened":
            dtype = "float32"
        # A frozen weight stays as it is, since rounding it in place would change the user's model for good.
        elif storage == "preferred" and half and parameter.trainable and not policy.master_weights:
            dtype = policy.dtype
        needs_master = dtype in HALF_TYPES and parameter.trainable and policy.master_weights
        return WeightPlan(parameter, dtype, needs_master, half, norm_or_bias, self.verdict(parameter.layer))


def ancestry(path: str) -> list[str]:
    """The path and those that hold it, innermost first."""
    steps = path.split(".") if path else []
    return [".".join(steps[:count]) for count in range(len(steps), -1, -1)]
