"""Running the step as a `tf.function`, with or without XLA."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self

import tensorflow as tf

from ampbridge import SettingError
from ampbridge.backend import CompiledFunction, Report, StepFunction, StepResult, Tensor
from ampbridge_tensorflow.private import functions
from ampbridge_tensorflow.state import strategies

_OPTIONS = ("autograph", "input_signature", "reduce_retracing")


def in_v1_graph() -> bool:
    """Whether operations are added straight to a v1 graph, where they only run if something fetches them."""
    return not tf.executing_eagerly() and not tf.inside_function()


def retracing(make: Callable[[], Any], state: Callable[[], Hashable]) -> Callable[..., StepResult]:
    """Return a `tf.function` that is made again whenever the Python state that it depends on changes.

    Args:
        make: Creates the `tf.function`.
        state: Returns the Python values that a trace would hold as constants.
    """
    function_for = functools.lru_cache(maxsize=1)(lambda _: make())
    return lambda *args: function_for(state())(*args)


def weight_or_one(weight: Tensor | None) -> Tensor:
    """Return a micro-batch's weight, with the default as a tensor so that another weight needs no new trace."""
    if weight is not None:
        return weight
    return _eager_one() if tf.executing_eagerly() else tf.ones(())


@functools.cache
def _eager_one() -> Tensor:
    return tf.ones(())


def compile_step(
    step: StepFunction,
    loss_fn: Callable[..., Any],
    mode: str | None,
    options: Mapping[str, Any],
    state: Callable[[], Hashable],
    replicated: bool,
) -> CompiledFunction:
    """Check the mode and options of `amp.compile`, and compile the step for one loss function.

    Args:
        step: The core's whole step.
        loss_fn: The user's loss function.
        mode: As in `amp.compile`.
        options: The `tf.function` options that the user gave.
        state: Returns the Python values that a trace would hold as constants.
        replicated: Whether the model was built under a distribution strategy.

    Returns:
        A function of the batch, the micro-batch's weight and the user's loss scale.
    """
    if mode == "eager":
        raise SettingError(
            f"The mode 'eager' compiles nothing, so it takes no options; got {min(options)!r}."
        )
    if mode not in (None, "graph", "xla", "v1"):
        raise SettingError(f"TensorFlow's modes are 'eager', 'graph', 'xla' and 'v1'; got {mode!r}.")
    if mode == "v1" and tf.compat.v1.executing_eagerly_outside_functions():
        raise SettingError("The mode 'v1' needs a v1 graph. Work in `with tf.Graph().as_default():`.")
    if unknown := sorted(options.keys() - set(_OPTIONS)):
        raise SettingError(
            f"amp.compile takes the options {', '.join(_OPTIONS)}; got {unknown[0]!r}. For XLA use mode='xla'."
        )
    if options.get("autograph", True):
        loss_fn = functions.with_autograph(loss_fn, always=True)

    def whole_step(batch: tuple[Any, ...], weight: Tensor, scale: Tensor | None) -> StepResult:
        return step(loss_fn, batch, weight, scale)

    def make() -> Any:
        def function(
            python_function: Callable[..., StepResult], **settings: Any
        ) -> Callable[..., StepResult]:
            compiled = tf.function(python_function, jit_compile=mode == "xla", autograph=False, **settings)
            return compiled if replicated else functions.with_quick_calls(compiled)

        if options.get("input_signature") is None:
            return function(whole_step, reduce_retracing=options.get("reduce_retracing", False))
        specs, scalar = tuple(options["input_signature"]), tf.TensorSpec(())
        own_scale = function(lambda b, w: whole_step(b, w, None), input_signature=(specs, scalar))
        given_scale = function(whole_step, input_signature=(specs, scalar, scalar))
        return lambda b, w, scale: own_scale(b, w) if scale is None else given_scale(b, w, scale)

    traces = retracing(make, state)

    def call(batch: tuple[Any, ...], weight: Tensor, scale: Tensor) -> StepResult:
        # Replicas cannot synchronise inside a nested function, so there the step joins the caller's graph.
        function = whole_step if replicated and strategies.in_replica() else traces
        return function(batch, weight_or_one(weight), scale)

    return call


class GraphReport(Report):
    """A report that `tf.nest` can take apart, so that a `tf.function` can return it."""

    def __tf_flatten__(self) -> tuple[Any, tuple[Any, ...]]:
        return self.reader, (dict(self.fields),)

    @classmethod
    def __tf_unflatten__(cls, reader: Any, components: tuple[Any, ...]) -> Self:
        return cls(components[0], reader)
