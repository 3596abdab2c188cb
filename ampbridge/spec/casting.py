"""What runs in half precision. The rule is decided here; a plugin recognises operations and rounds."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias

from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError

PROJECTIONS = ("linear", "conv")
PRODUCTS = (*PROJECTIONS, "matmul")
OPERATIONS = (*PRODUCTS, "norm", "softmax", "activation", "elementwise")
"""The kinds that allow and deny lists name.

linear: a product in which one operand is a parameter or a view of one, recurrent layers included.
conv: any convolution. matmul: a product of two activations, as in attention.
norm: layer, batch, group, instance and RMS normalisation. softmax: softmax and log-softmax.
activation: relu, gelu, silu, tanh and sigmoid. elementwise: + - * / of two floating tensors.
"""

Verdict: TypeAlias = Literal["allow", "deny", "half", "allow_half"] | None
"""`half` keeps a layer out of FP8, and says nothing else. Inside an allowed layer it becomes `allow_half`."""
ALLOWED = ("allow", "allow_half")
OUT_OF_FP8 = ("deny", "half", "allow_half")
Precision: TypeAlias = Literal["half", "full", "inputs"]


@dataclass(frozen=True)
class Casting:
    """The part of a policy that autocast follows. `Policy.casting` makes it.

    Args:
        dtype: As in `Policy`, like `allow_ops`, `deny_ops`, `allow_layers`, `deny_layers`, `promote`, `fp8`
            and `half_layers`.
        exact: Whether the policy's arithmetic is `exact`.
        half_weights: Whether weights have half working copies, as at O2.
    """

    dtype: str
    exact: bool = False
    half_weights: bool = False
    allow_ops: tuple[str, ...] = ()
    deny_ops: tuple[str, ...] = ()
    allow_layers: tuple[str, ...] = ()
    deny_layers: tuple[str, ...] = ()
    promote: bool = True
    fp8: str | None = None
    half_layers: tuple[str, ...] = ()

    @property
    def has_lists(self) -> bool:
        """Whether the policy overrides the default precision of any operation or layer."""
        lists = self.allow_ops + self.deny_ops + self.allow_layers + self.deny_layers + self.half_layers
        return bool(lists) or not self.promote

    def precision(self, kind: str, layer: Verdict = None) -> Precision:
        """Decide in which precision an operation runs.

        Args:
            kind: One of `OPERATIONS`, such as `linear`.
            layer: The verdict on the innermost listed layer around the operation.

        Returns:
            `half` if its operands and result are rounded, and `full` for float32, or float64 under `exact`.
            `inputs` means the type of its operands, and the wider one where they are mixed.
        """
        if self.dtype == "float32" or layer == "deny" or (layer not in ALLOWED and kind in self.deny_ops):
            return "full"
        if self.exact:
            return "half" if kind in PROJECTIONS else "full"
        if kind in PRODUCTS or kind in self.allow_ops or layer in ALLOWED:
            return "half"
        return "half" if not self.promote and kind in ("activation", "elementwise") else "inputs"

    def quantizes(self, kind: str, layer: Verdict = None, weights: Iterable[Verdict] = ()) -> bool:
        """Tell whether a product's operands are quantized to FP8.

        Args:
            kind: As in `precision`, like `layer`.
            weights: The verdicts on the layers of its weights. One that is kept out stays out wherever it is used.

        Returns:
            True if they are. The caller leaves a recurrent layer's products out, although their kind is `linear`.
        """
        if self.fp8 is None or kind != "linear" or self.precision(kind, layer) != "half":
            return False
        return not any([verdict in OUT_OF_FP8 for verdict in (layer, *weights)])  # noqa: C419 - dynamo traces it

    def rounds_weight(self, *, in_norm: bool, layer: Verdict) -> bool:
        """Tell whether a weight has a half working copy.

        Args:
            in_norm: Whether it belongs to a normalisation layer.
            layer: The verdict on its layer.

        Returns:
            True if the forward pass sees it rounded.
        """
        return self.half_weights and not in_norm and layer != "deny"

    def verdict(self, names: Collection[str]) -> Verdict:
        """Return what the lists say of a layer that is known by any of these `names`. Deny wins."""
        if any(matching(pattern, names) for pattern in self.deny_layers):
            return "deny"
        if any(matching(pattern, names) for pattern in self.half_layers):
            return "half"
        return "allow" if any(matching(pattern, names) for pattern in self.allow_layers) else None

    def check_layers(self, names: Collection[str]) -> None:
        """Raise a SettingError if a listed pattern matches none of the layers' `names`."""
        require_matches("allow_layers", self.allow_layers, names)
        require_matches("deny_layers", self.deny_layers, names)
        require_matches("half_layers", self.half_layers, names)


def nested(outer: Verdict, own: Verdict) -> Verdict:
    """Combine what the lists say of a layer with what holds where it is called.

    Args:
        outer: The verdict around the call.
        own: The verdict on the layer.

    Returns:
        The verdict inside the layer.
    """
    if own != "half":
        return own or outer
    return "deny" if outer == "deny" else "allow_half" if outer in ALLOWED else "half"


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a shell-style pattern selects."""
    return [name for name in names if name == pattern or fnmatchcase(name, pattern)]


def require_matches(setting: str, patterns: Iterable[str], names: Collection[str]) -> None:
    for pattern in patterns:
        if not matching(pattern, names):
            hint = checks.suggestion(pattern, names) or f" It has {checks.shown([n for n in names if n])}."
            raise SettingError(f"{setting} names {pattern!r}, which matches nothing in the model.{hint}")
