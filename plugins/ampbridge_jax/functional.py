"""The step as a pure function, for Equinox, Flax Linen and plain pytrees."""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ampbridge import AmpWarning, MixedPrecision, Policy, Report, SettingError, optim
from ampbridge.backend import Tensor
from ampbridge_jax.backend import JaxBackend
from ampbridge_jax.private import tracing
from ampbridge_jax.private.primitives import with_x64
from ampbridge_jax.pure_state import Run, State, Static
from ampbridge_jax.pytrees import parted
from ampbridge_jax.replicas import pinned, placed_like, settled
from ampbridge_jax.trees import Tree


class Functional:
    """Trains a pytree of parameters under a policy, with a step that is a pure function.

    The step, `params`, `model_state`, `apply` and `with_lr` work inside your own `jax.jit`, `lax.scan` and `jax.vmap`.

    Args:
        optimizer: One from `ampbridge.optim` or an optax transformation, or a list of them.
        policy: The precision, the loss scaling and the other settings.
        scheduler: As in `MixedPrecision`, like `edit_gradients`.

    Example:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> from ampbridge import Policy, optim
        >>> amp = Functional(optim.SGD(0.5), Policy("float16", loss_scale=128))
        >>> state = amp.init({"w": jnp.ones((4, 1))})
        >>> def loss_fn(params, x):
        ...     return (x @ params["w"]).mean()
        >>> state, report = jax.jit(lambda state, x: amp.step(state, loss_fn, x))(state, jnp.ones((8, 4)))
        >>> float(report.loss), amp.params(state)["w"].ravel().tolist()
        (4.0, [0.5, 0.5, 0.5, 0.5])
    """

    def __init__(
        self, optimizer: Any, policy: Policy, *, scheduler: Any = None, edit_gradients: Any = None
    ) -> None:
        if not isinstance(policy, Policy):
            raise SettingError(
                f"policy must be a Policy, such as Policy('float16'); got a {type(policy).__name__}."
            )
        self.policy, self._settings = policy, {"scheduler": scheduler, "edit_gradients": edit_gradients}
        self._optimizers = list(optimizer) if type(optimizer) in (list, tuple) else [optimizer]
        self._has_state = False
        for neutral in (own for own in self._optimizers if isinstance(own, optim.Optimizer)):
            neutral.follow_lr(self._warn_of_rate)

    def _warn_of_rate(self, lr: float) -> None:
        if self._has_state:
            message = "Setting optimizer.lr changes no state that exists. Use state = amp.with_lr(state, lr)."
            warnings.warn(message, AmpWarning, stacklevel=3)

    def init(self, params: Any, *, model_state: Any = None, frozen: str | Sequence[str] = ()) -> State:
        """Make the first state.

        Args:
            params: A pytree, such as an Equinox model. Its floating-point arrays are the weights.
            model_state: A pytree of what the forward pass changes, such as batch statistics. A skipped step puts it
                back. With it, the loss function takes and returns it, as `step` describes.
            frozen: Names or shell patterns of weights not to train. A name covers all that is below it.

        Returns:
            The state. Its optimizer's arrays are sharded as the weights are.
        """
        tree = Tree(params, model_state, frozen=frozen)
        optimizers = [
            copy.deepcopy(own) if isinstance(own, optim.Optimizer) else own for own in self._optimizers
        ]
        with JaxBackend.traced_set_up():
            run = Run(self, tree, MixedPrecision(tree, optimizers, self.policy, **self._settings), optimizers)
        arrays = dict(zip(run.cells, settled(list(run.arrays().values())), strict=True))
        state, self._has_state = State(arrays, Static(run, {})), True
        run.empty()
        return state

    def _run_of(self, state: State) -> Run:
        if not isinstance(state, State):
            raise SettingError(
                f"The first argument must be the state that init made; got a {type(state).__name__}."
            )
        if state._static.run.owner is not self:
            raise SettingError("This state comes from another Functional. Move it with save and load.")
        return state._static.run

    def _purely(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`exact` needs 64-bit types, which the user's `jit` would compile without."""
        if self.policy.arithmetic != "exact" or tracing.is_eager() or jax.config.jax_enable_x64:
            return function(*arguments)
        given = parted(arguments, lambda leaf: isinstance(leaf, jax.Array))

        def flat(arrays: list[Tensor]) -> Any:
            with JaxBackend.without_users_x64():
                return parted(
                    function(*given.skeleton.filled(arrays)), lambda leaf: isinstance(leaf, jax.Array)
                )

        return with_x64(flat, given.arrays).joined()

    def step(
        self,
        state: State,
        loss_fn: Callable[..., Any],
        *batch: Any,
        weight: Any = 1,
        scale: Any = None,
        optimizer: Any = None,
        **keywords: Any,
    ) -> tuple[State, Report]:
        """Train on one micro-batch, and update the weights if it completes an accumulation window.

        Args:
            state: The state before the step. It is not changed.
            loss_fn: `loss_fn(params, *batch)` returns a loss, or `(loss, extras)`. If the state has a `model_state`,
                `loss_fn(params, model_state, *batch)` returns that result and the new `model_state`, as a pair.
            *batch: Its other arguments.
            weight: As in `MixedPrecision.step`, like `scale`, `optimizer` and `keywords`.

        Returns:
            The next state, and a report. Both are pytrees.
        """
        run = self._run_of(state)
        forward, chosen = self._bound(run, loss_fn), self._own_optimizer(run, optimizer)

        def pure(arrays: Mapping[str, Tensor], batch: Any, keywords: Any, weight: Any, scale: Any) -> Any:
            with run.lent(arrays), run.backend.traced():
                report = run.amp.step(
                    forward, *batch, weight=weight, scale=scale, optimizer=chosen, **keywords
                )
                return {key: pinned(array, shardings.get(key)) for key, array in run.arrays().items()}, report

        shardings = state._shardings()
        arrays, report = self._purely(pure, state.arrays, batch, keywords, weight, scale)
        return State(arrays, Static(run, shardings)), report

    def _own_optimizer(self, run: Run, optimizer: Any) -> Any:
        """The run has copies of the neutral optimizers. It refuses any other itself."""
        return next(
            (own for own, given in zip(run.optimizers, self._optimizers, strict=True) if given is optimizer),
            optimizer,
        )

    def _bound(self, run: Run, loss_fn: Any) -> Any:
        tree = run.tree

        def forward(*batch: Any, **keywords: Any) -> Any:
            if not run.has_model_state:
                return loss_fn(tree.params, *batch, **keywords)
            result = loss_fn(tree.params, tree.model_state, *batch, **keywords)
            if not isinstance(result, tuple) or len(result) != 2:
                raise SettingError(
                    "With a model_state, the loss function must return (loss, model_state) or "
                    "((loss, extras), model_state)."
                )
            tree.model_state = result[1]
            for name, array in tree.parts["model_state"].arrays.items():
                if array.shape != (shape := run.types[f"buffer/model_state.{name}"][0]):
                    raise SettingError(
                        f"The loss function returned the model_state's {name!r} in the shape {array.shape}, and init "
                        f"was given {shape}. A step keeps each shape."
                    )
            return result[0]

        return forward if callable(loss_fn) else loss_fn

    def flush(self, state: State) -> tuple[State, Report]:
        """End an accumulation window early, as at the end of an epoch.

        Args:
            state: The state before.

        Returns:
            The next state, and the report of the update.
        """
        run = self._run_of(state)

        def pure(arrays: Mapping[str, Tensor]) -> Any:
            with run.lent(arrays), run.backend.traced():
                report = run.amp.flush()
                return {key: pinned(array, shardings.get(key)) for key, array in run.arrays().items()}, report

        shardings = state._shardings()
        arrays, report = self._purely(pure, state.arrays)
        return State(arrays, Static(run, shardings)), report

    def params(self, state: State, *, averaged: bool = False) -> Any:
        """Read the parameters.

        Args:
            state: A state.
            averaged: Whether to give the moving average that `Policy(ema_decay=...)` keeps.

        Returns:
            The pytree that `init` was given, in the same types, with the master weights in it.
        """
        run, arrays = self._run_of(state), state.arrays
        if averaged and self.policy.ema_decay is None:
            raise SettingError("This run keeps no moving average. Set Policy(ema_decay=...), such as 0.999.")
        types, found = {w.name: dtype for w, dtype in run.backend.models.own_types.items()}, []
        for name in run.tree.parts["params"].arrays:
            array = arrays[f"weight/{name}/0" if name in types else f"buffer/{name}"]
            if averaged and f"average/{name}" in arrays:
                array = jnp.where(arrays["counter/updates"] > 0, arrays[f"average/{name}"], array)
            found.append(array.astype(types[name]) if name in types and array.dtype != types[name] else array)
        return run.tree.parts["params"].skeleton.filled(found)

    def model_state(self, state: State) -> Any:
        """Read the model's other state.

        Args:
            state: A state.

        Returns:
            A pytree like the `model_state` that `init` was given.
        """
        part = self._run_of(state).tree.parts["model_state"]
        return part.skeleton.filled([state.arrays[f"buffer/model_state.{name}"] for name in part.arrays])

    def apply(self, state: State, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """Compute in the policy's precision, as for evaluation.

        Args:
            state: A state.
            function: It is called as the loss function of `step` is, and may return anything.
            *args: Its other arguments, like `keywords`.

        Returns:
            What `function` returned.
        """
        run = self._run_of(state)

        def forward(args: Any, keywords: Any) -> tuple[None, Any]:
            given = (run.tree.params, run.tree.model_state)[: 1 + run.has_model_state]
            return None, function(*given, *args, **keywords)

        def pure(arrays: Mapping[str, Tensor], args: Any, keywords: Any) -> Any:
            with run.lent(arrays), run.backend.traced(), run.backend.outside():
                return run.backend.evaluate(forward, (args, keywords))

        return self._purely(pure, state.arrays, args, keywords)

    def with_lr(self, state: State, lr: Any, *, optimizer: Any = None) -> State:
        """Set the learning rate. Nothing is compiled again.

        Args:
            state: A state.
            lr: The new rate. An optax transformation must be made with `optax.inject_hyperparams`.
            optimizer: Which of several optimizers to set it for. The default is all.

        Returns:
            The state with that rate.
        """
        from ampbridge_jax.optimizers import RATE

        self._run_of(state)
        arrays = dict(state.arrays)
        places = [p for p, own in enumerate(self._optimizers) if optimizer is None or own is optimizer]
        if not places:
            raise SettingError("optimizer must be one of those that Functional was given.")
        if not isinstance(lr, jax.Array):
            lr = optim.SGD(lr).lr
        for place in places:
            own = [key for key in arrays if key.startswith(f"optimizer{place}/")]
            keys = [key for key in own if key == f"optimizer{place}/lr" or key.endswith(RATE)]
            if not keys or any("hyperparams_states.learning_rate" in key for key in own):
                raise SettingError(
                    "This optax transformation has no learning rate that could be set. Make it with "
                    "optax.inject_hyperparams(optax.adamw)(learning_rate=...), and a number rather than a schedule."
                )
            arrays |= {
                key: placed_like(jnp.asarray(lr, arrays[key].dtype).reshape(()), arrays[key]) for key in keys
            }
        return State(arrays, state._static)

    @contextlib.contextmanager
    def _on_host(self, state: State, action: str) -> Iterator[Run]:
        run = self._run_of(state)
        if any(isinstance(array, jax.core.Tracer) for array in state.arrays.values()):
            raise SettingError(
                f"{action} needs the state's values, so it cannot be called inside jit or scan."
            )
        with run.lent(state.arrays):
            yield run

    def diagnose(self, state: State, loss_fn: Callable[..., Any], *batch: Any, **keywords: Any) -> Any:
        """Find out why a batch fails in half precision, as `MixedPrecision.diagnose` does.

        Args:
            state: A state.
            loss_fn: As in `step`, like `batch` and `keywords`.

        Returns:
            The diagnosis.
        """
        with self._on_host(state, "diagnose") as run:
            return run.amp.diagnose(self._bound(run, loss_fn), *batch, **keywords)

    def fp8_layers(self, state: State) -> Any:
        """List the layers that `Policy(fp8=...)` quantizes, as `MixedPrecision.fp8_layers` does.

        Args:
            state: A state.

        Returns:
            A list of `(layer, is_fp8, reason)`, which prints as a table.
        """
        with self._on_host(state, "fp8_layers") as run:
            return run.amp.fp8_layers()

    def check(self, state: State) -> None:
        """Raise the aborts and warnings that a state has recorded. Reading a report's field does so too.

        Args:
            state: A state.
        """
        with self._on_host(state, "check") as run:
            run.amp.check()

    def save(self, state: State, path: str | os.PathLike[str], *, frozen: bool = True) -> None:
        """Write a checkpoint, as `MixedPrecision.save` does.

        Args:
            state: The state to save.
            path: The file to write.
            frozen: False leaves frozen weights out.
        """
        with self._on_host(state, "save") as run:
            for place, own in enumerate(run.optimizers):
                if isinstance(own, optim.Optimizer) and (
                    lr := np.asarray(state.arrays[f"optimizer{place}/lr"])
                ) != np.float32(own.lr):
                    own.lr = float(lr)
            run.amp.save(path, frozen=frozen)

    def load(self, state: State, path: str | os.PathLike[str], *, mapping: Any = None) -> State:
        """Read a checkpoint, from this framework or another. One that does not fit is refused.

        Args:
            state: A state of the same model, whose shardings the new one gets.
            path: The file to read.
            mapping: As in `MixedPrecision.load`.

        Returns:
            The saved state.
        """
        with self._on_host(state, "load") as run:
            run.amp.load(path, mapping=mapping)
            return State(run.arrays(), Static(run, {}))
