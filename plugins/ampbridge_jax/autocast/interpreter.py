"""Running primitives and jaxprs under a policy's rules."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from jax.extend.core import Literal

from ampbridge import AmpWarning
from ampbridge.backend import Masks, Side, Tensor, Verdict, nested
from ampbridge_jax.autocast import marks
from ampbridge_jax.autocast.operations import PRODUCTS, SOLVERS, Operation, masks_of, summary
from ampbridge_jax.autocast.rules import Rules, Scope
from ampbridge_jax.autocast.values import FLOATS, Parameter, Value, literal
from ampbridge_jax.dropout import draw_mask
from ampbridge_jax.private import equations

Handler: TypeAlias = Callable[["Interpreter", Operation, Sequence[Value]], list[Value]]


class Observer(Protocol):
    """Follows the layers of an eager pass."""

    def enter(self, scope: Scope) -> None: ...
    def see(self, scope: Scope, side: Side, arrays: Sequence[Tensor]) -> list[Tensor]: ...
    def leave(self, scope: Scope) -> None: ...


class Interpreter:
    """The state of one forward pass.

    Args:
        rules: The arithmetic.
        handlers: By name, what runs each primitive that holds a jaxpr.
        verdicts: What the policy says of each layer, by name.
        known: Gives the value behind an array that a jaxpr closes over.
    """

    def __init__(
        self,
        rules: Rules,
        handlers: Mapping[str, Handler],
        verdicts: Mapping[str, Verdict],
        known: Callable[[Any], Value] = literal,
    ) -> None:
        self.rules, self._handlers, self._verdicts, self._known = rules, handlers, verdicts, known
        self._scopes = [Scope()]
        self.masks: Masks | None = None
        self.sites_passed: Any = 0
        """The dropout sites that earlier turns of the loops around this code took."""
        self.observer: Observer | None = None
        self.compiled: dict[Any, Any] | None = None
        """If the pass is eager: the user's `jit` functions with the casts in them, kept from pass to pass."""
        self.warns_of_copies = False

    @property
    def scope(self) -> Scope:
        return self._scopes[-1]

    def fork(self, kind: str | None = None) -> "Interpreter":
        """One for a body that JAX traces, which may be several times or much later."""
        other = copy.copy(self)
        other._scopes, other.observer, other.compiled = (
            [self.scope._replace(kind=kind or self.scope.kind)],
            None,
            None,
        )
        other.masks = self.masks and self.masks.fork()
        return other

    def pass_sites(self, operation: Operation) -> None:
        """Count the masks that forks have drawn for the bodies of `operation`."""
        if self.masks is not None:
            position = self.masks.position
            self.masks.position = position._replace(
                site=position.site + masks_of(operation.name, operation.params)
            )

    def apply(self, operation: Operation, values: Sequence[Value]) -> list[Value]:
        name = operation.name
        if name in self._handlers:
            return self._handlers[name](self, operation, values)
        if name in PRODUCTS and FLOATS.issuperset(operation.dtypes[:2]):
            return [self.rules.product(operation, values, self.scope)]
        if operation.primitive is marks.MARK:
            return self._note(operation.params["note"], values)
        if operation.primitive is marks.MASK:
            assert self.masks is not None
            return [Value(draw_mask(self.masks, self.sites_passed, **operation.params))]
        inner = equations.inner_jaxprs(operation.params) if name not in SOLVERS else ()
        if self.rules.casting.dtype != "float32" and any(summary(jaxpr).names & PRODUCTS for jaxpr in inner):
            warnings.warn(
                f"Autocast cannot enter the primitive {name!r}, so the products in it run in the types that it is "
                f"given. Cast its operands to {self.rules.casting.dtype} yourself.",
                AmpWarning,
                stacklevel=2,
            )
        return self.rules.other(operation, values, self.scope)

    def evaluate(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, names, constants = equations.opened(jaxpr)
        values = dict(zip([*names, *jaxpr.invars], [*map(self._known, constants), *arguments], strict=True))

        def read(variable: Any) -> Value:
            return self._known(variable.val) if isinstance(variable, Literal) else values[variable]

        for equation in jaxpr.eqns:
            dtypes = [getattr(variable.aval, "dtype", None) for variable in equation.invars]
            operation = Operation(equation.primitive, equation.params, dtypes, equations.callers(equation))
            with equations.location(equation), equation.ctx.manager:
                results = self.apply(operation, [read(variable) for variable in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]

    def within(self, kind: str | None, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        """Evaluate a jaxpr that is part of a function of this `kind`, which its own equations do not show."""
        self._scopes.append(self.scope._replace(kind=self.scope.kind or kind))
        depth = len(self._scopes)
        try:
            return self.evaluate(jaxpr, arguments)
        finally:
            del self._scopes[depth - 1 :]

    def _note(self, note: marks.Note, values: Sequence[Value]) -> list[Value]:
        if isinstance(note, marks.Enter):
            self._scopes.append(self._entered(note, values))
        scope, observer = self.scope, self.observer if self.scope.name is not None else None
        if isinstance(note, marks.Show):
            values = [self.rules.crossing(self.rules.settled(value), note.side, scope) for value in values]
            if observer is not None:
                arrays = observer.see(scope, note.side, [value.array for value in values])
                return [value._replace(array=array) for value, array in zip(values, arrays, strict=True)]
        elif observer is not None:
            (observer.enter if isinstance(note, marks.Enter) else observer.leave)(scope)
        if isinstance(note, marks.Leave) and len(self._scopes) > 1:
            self._scopes.pop()
        return list(values)

    def _entered(self, note: marks.Enter, anchors: Sequence[Value]) -> Scope:
        outer, name, tag = self.scope, note.name, anchors[0].tag if anchors else None
        if isinstance(tag, Parameter) and f".{tag.name}".endswith(f".{note.anchor}"):
            name = tag.name.removesuffix(note.anchor).removesuffix(".")
        elif anchors and self.warns_of_copies:
            warnings.warn(
                "allow_layers and deny_layers do not reach a layer here, which was copied before the autocast block "
                "began. Call the whole model inside the block, or put the block around the transformed function.",
                AmpWarning,
                stacklevel=2,
            )
        own = self._verdicts.get(name) if name is not None else None
        verdict, cells = note.verdict or nested(outer.verdict, own), outer.cells + note.is_recurrent
        return Scope(name, verdict, note.kind, note.layer, cells, note.is_recurrent and cells == 1)
