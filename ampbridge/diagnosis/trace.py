"""The record of one pass: each call of a layer, with summaries of what went in and came out."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from ampbridge.backend import Array, is_norm
from ampbridge.backend.probing import Side
from ampbridge.diagnosis.summaries import Summary, joined, summarise
from ampbridge.spec.policy import Policy

LOSS = "(loss)"
"""Stands for the code of the loss function that is outside every layer."""

Place: TypeAlias = Side | Literal["weights"]
Key: TypeAlias = tuple[str, int, Place, int]


@dataclass(eq=False)
class Call:
    layer: str
    layer_type: type
    parent: "Call | None"
    number: int = 0
    """How often the layer had been called before."""
    denied: bool = False
    is_leaf: bool = True
    has_weights: bool = False
    seen: "list[Observation]" = field(default_factory=list)

    def at(self, place: Place) -> "list[Observation]":
        return [observation for observation in self.seen if observation.place == place]


@dataclass(eq=False)
class Observation:
    """An input or an output of a call, or the trainable weights of its layer, of which only the gradient is kept."""

    call: Call
    place: Place
    position: int
    value: Summary | None = None
    gradient: Summary | None = None

    @property
    def key(self) -> Key:
        """What finds the same tensor in another pass."""
        return self.call.layer, self.call.number, self.place, self.position

    @property
    def maker(self) -> Call:
        """The call whose own code gave the value. An input comes from the layer around the call."""
        return self.call.parent if self.place == "input" and self.call.parent else self.call

    @property
    def gradient_maker(self) -> Call:
        return self.call.parent if self.place == "output" and self.call.parent else self.call


class Trace:
    """The `Probe` of one pass under a `policy` and a loss `scale`.

    Attributes:
        observations: In the order of the forward pass. The backward pass meets them in reverse. The last is the loss.
        error: What the pass raised, after a value had stopped being finite.
    """

    def __init__(self, policy: Policy, scale: float) -> None:
        self.policy, self.scale, self.is_open = policy, scale, True
        self.calls = [Call(LOSS, object, None, is_leaf=False)]
        self.layers: dict[str, object] = {}
        self.observations: list[Observation] = []
        self.error: Exception | None = None
        self._running, self._counts = self.calls[0], Counter[str]()
        self._tied: Collection[str] = ()
        self._by_key: dict[Key, Observation] = {}

    # As a probe

    def enter(self, name: str, layer: object, denied: bool) -> None:
        self.layers[name] = layer
        self._running.is_leaf = False
        self._running = Call(name, type(layer), self._running, self._counts[name], denied)
        self._counts[name] += 1
        self.calls.append(self._running)

    def see(self, side: Side, value: Array) -> Callable[[Array], None]:
        observation = self._observe(self._running, side, summarise(value))
        self.observations.append(observation)

        def see_gradient(gradient: Array) -> None:
            if not self.is_open:  # Otherwise it is the model's own, for a gradient penalty.
                observation.gradient = summarise(gradient, self.scale)

        return see_gradient

    def leave(self, name: str) -> None:
        call = self._running
        while call.parent is not None and call.layer != name:  # The model has caught an inner layer's error.
            call = call.parent
        self._running = call.parent or call

    def _observe(self, call: Call, place: Place, value: Summary | None) -> Observation:
        observation = Observation(call, place, len(call.at(place)), value)
        call.seen.append(observation)
        self._by_key[observation.key] = observation
        return observation

    # After the passes

    def end_forward(self, loss: Array) -> None:
        self._running = self.calls[0]
        self.see("output", loss)
        self.is_open = False

    def add_weights(self, gradients: Mapping[str, Summary | None], tied: Collection[str]) -> None:
        """Give each weight, by name, to the nearest layer around it that was called. `tied` layers share one."""
        self._tied = tied
        first = {call.layer: call for call in reversed(self.calls)}
        owned: dict[str, list[Summary]] = {}
        for name, gradient in gradients.items():
            owner = next((path for path in _holders(name) if path in first), None)
            if owner is None:  # The backend shows no layers.
                owner = name.rpartition(".")[0]
                first[owner] = Call(owner, object, self.calls[0])
            owned.setdefault(owner, []).extend([] if gradient is None else [gradient])
        for call in self.calls:
            call.has_weights = call.layer in owned or call.layer in tied
        waiting = {first[name]: self._observe(first[name], "weights", None) for name in owned if owned[name]}
        for call, observation in waiting.items():
            observation.gradient = joined(owned[call.layer])
        # The backward pass finishes a layer's weights after its inner layers, and before its inputs.
        ordered = []
        for observation in self.observations:
            makers = [observation.maker]
            while makers[-1].parent is not None:
                makers.append(makers[-1].parent)
            ordered += [*(waiting.pop(call) for call in reversed(makers) if call in waiting), observation]
        self.observations = [*waiting.values(), *ordered]

    # Reading

    def twin(self, observation: Observation) -> Observation | None:
        """The same tensor as one of another pass."""
        return self._by_key.get(observation.key)

    @property
    def loss(self) -> Summary | None:
        return next((seen.value for seen in self.calls[0].at("output")), None)

    @property
    def has_finite_loss(self) -> bool:
        return self.loss is not None and self.loss.is_finite

    @property
    def is_finite(self) -> bool:
        """Whether a step would be applied."""
        gradients = (seen.gradient for seen in self.observations if seen.place == "weights")
        return self.has_finite_loss and self.error is None and all(g and g.is_finite for g in gradients)

    def rounds(self, call: Call) -> bool:
        """Whether a call is a projection in the half type, as far as can be told from outside."""
        if not call.has_weights or call.denied or is_norm(call.layer_type):
            return False
        inputs = [seen.value for seen in call.at("input") if seen.value]
        is_table = call.layer_type.__name__ == "Embedding"  # A Keras Sequential gives it floats.
        is_lookup = is_table or (bool(inputs) and all(value.is_integer for value in inputs))
        return self.policy.level == "O2" or not is_lookup or call.layer in self._tied


def _holders(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name
