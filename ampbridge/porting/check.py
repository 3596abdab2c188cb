"""`check_port`: copy the weights, train both models in lockstep, and locate the first difference."""

import contextlib
import dataclasses
import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from ampbridge.backend import HALF_TYPES, Array, Piece
from ampbridge.comparison.compare import concluded
from ampbridge.comparison.exact.comparator import Comparator
from ampbridge.comparison.recordings.cursor import RunCursor, advance
from ampbridge.comparison.recordings.recording import Recording
from ampbridge.comparison.result import Comparison, Difference
from ampbridge.files.progress import show_progress
from ampbridge.layouts.differences import differences
from ampbridge.layouts.pairs import Pairing, label
from ampbridge.layouts.views import changes_of
from ampbridge.mixed_precision import MixedPrecision
from ampbridge.porting.anchors import SideBySide
from ampbridge.porting.causes import SIDES, later_cause
from ampbridge.porting.locating import Locator, is_in_stack, named
from ampbridge.porting.recorder import record_views
from ampbridge.porting.result import PortCheck
from ampbridge.porting.search import Search
from ampbridge.porting.subjects import Subject, as_arrays, runs_of
from ampbridge.porting.watching import Watched, watch
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.optim import SGD, Optimizer
from ampbridge.spec.policy import Policy
from ampbridge.training.arguments import with_extras
from ampbridge.training.draws import sites_of

_TOLERANCE = 1e-11
"""What two float64 forward passes may differ by, as a share of the largest value."""


def check_port(
    original: tuple[Any, Callable[..., Any]],
    port: tuple[Any, Callable[..., Any]],
    batches: Iterable[Any],
    *,
    policy: Policy | None = None,
    optimizer: Optimizer | None = None,
    mapping: Mapping[Any, Any] | Pairing | None = None,
) -> PortCheck:
    """Check that a port trains bit for bit as its original does, and otherwise find where and why they part.

    It copies the weights, and trains both models under `exact` until they differ or the batches end. Dropout gets
    the same masks in both. Afterwards the models and all random generators are as they were.

    Args:
        original: A model or a list of models, and the loss function that `MixedPrecision.step` would be given.
        port: The same for the port, which may be in another framework.
        batches: One for each step. A batch is a tuple of NumPy arrays, which each loss function is given as its
            framework's tensors. A dict gives keyword arguments.
        policy: The default is bfloat16 at O2, with gradients clipped to 1. Its arithmetic is made `exact`, and it
            is given a seed if it has none.
        optimizer: One from `ampbridge.optim`. The default is `SGD(0.01)`.
        mapping: As in `copy_weights`.

    Returns:
        Whether they `match`, and the `first_difference`. Print it for the verdict.

    Example:
        >>> import numpy as np
        >>> import torch
        >>> from ampbridge import check_port
        >>> model, port = torch.nn.Linear(4, 2), torch.nn.Sequential(torch.nn.Linear(4, 2))
        >>> batches = [(np.full((8, 4), n, np.float32),) for n in range(3)]
        >>> check_port((model, lambda x: model(x).square().mean()), (port, lambda x: (port(x) ** 2).mean()), batches)
        Match: 3 steps agree bit for bit.
    """
    subjects = [_subject(given, side) for given, side in zip((original, port), SIDES, strict=True)]
    if {*map(id, subjects[0].models)} & {*map(id, subjects[1].models)}:
        raise SettingError("The original and the port are the same model. Build a second one.")
    policy, optimizer = _policy(policy, subjects), _optimizer(optimizer)
    total = f" of {len(batches)}" if isinstance(batches, Sized) else ""
    steps = _batches(batches)
    first = next(steps)
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        stack.callback(show_progress, "")
        sides = []
        for subject, (_, loss_fn), name in zip(subjects, (original, port), SIDES, strict=True):
            stack.callback(subject.state.backend.set_gradients_aside())
            stack.enter_context(subject.kept())
            with _noting(name):
                amp = MixedPrecision(list(subject.models), optimizer, policy)
            stack.callback(amp.export)
            sides.append(_Side(name, amp, loss_fn))
        show_progress("Checking the port: pairing the layers")
        models = [(side.subject, functools.partial(side.watch, first)) for side in sides]
        search = Search(models[0], models[1], mapping, _TOLERANCE)
        seen, cargo = search.seen, search.cargo
        _require_same_draws(policy, optimizer, sides, seen.pairing)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        views = [pair.source for pair in seen.pairing.pairs], [pair.target for pair in seen.pairing.pairs]
        runs = [
            stack.enter_context(side.recorded(own, folder)) for side, own in zip(sides, views, strict=True)
        ]
        comparator = Comparator(runs[0], runs[1])
        found = comparator.at_start()
        for number, batch in enumerate(itertools.chain([first], steps), 1):
            show_progress(f"Checking the port: step {number}{total}")
            before = [side.step(batch) for side in sides]
            advance(*runs)
            if found := found or comparator.at_step():
                show_progress(f"Checking the port: locating the difference at step {number}")
                for side, values in zip(sides, before, strict=True):
                    side.subject.rewrite(values)
                break
        result = concluded(comparator, found)
        if found is not None and found.stage == "start":
            found.cause = later_cause(found, seen, runs) or found.cause
            found.why = found.why.partition("; ampbridge.copy_weights")[0]
        elif found is not None and found.stage != "scale":
            _locate(found, sides, batch, seen.pairing, runs)
        _describe(result, sides, cargo.pairing)
        return PortCheck(result, search.confirmed() if result.matches else cargo.pairing)


# The arguments


def _subject(given: Any, side: str) -> Subject:
    if not (isinstance(given, tuple | list) and len(given) == 2 and callable(given[1])):
        raise SettingError(f"Give {side} as (model, loss_fn); got a {type(given).__name__}.")
    subject = Subject(given[0], "check_port")
    if runs_of(subject.models):
        raise SettingError(
            f"A MixedPrecision is training {side}, and check_port needs a run of its own. Check before you make "
            "it, or end it with export()."
        )
    return subject


def _policy(policy: Policy | None, subjects: Sequence[Subject]) -> Policy:
    if policy is None:
        is_float16 = any(w.stored.dtype == "float16" for s in subjects for w in s.state.backend.weights)
        is_half = any(w.stored.dtype in HALF_TYPES for s in subjects for w in s.state.backend.weights)
        policy = Policy("float16" if is_float16 else "bfloat16", level="O2", loss_scale="none", clip_norm=1.0)
        if not is_half and len({any(map(is_in_stack, subject.state.pieces())) for subject in subjects}) > 1:
            policy = Policy(
                "float32", clip_norm=1.0
            )  # Half precision rounds between layers, but not inside a stack.
    if not isinstance(policy, Policy):
        raise SettingError(f"policy must be a Policy, such as Policy('float16'); got {checks.shown(policy)}.")
    gets_seed = policy.seed is None and all(subject.state.backend.seeds_dropout for subject in subjects)
    return dataclasses.replace(policy, arithmetic="exact", seed=0 if gets_seed else policy.seed)


def _optimizer(optimizer: Any) -> Optimizer:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise SettingError(
            "The optimizer must be one from ampbridge.optim, which computes the same update for both models; got "
            f"a {type(optimizer).__name__}. To compare the frameworks' own, use ampbridge.record."
        )
    return optimizer or SGD(0.01)


def _batches(batches: Any) -> Iterator[Any]:
    form = "Give a list of batches, each a tuple of NumPy arrays, as in [(x1, y1), (x2, y2)]"
    if not isinstance(batches, Iterable) or isinstance(batches, Mapping | str):
        raise SettingError(f"{form}; got a {type(batches).__name__}.")
    batch = None
    for batch in map(as_arrays, batches):
        is_array = isinstance(batch, np.ndarray) and not isinstance(batches, tuple)
        if not (is_array or isinstance(batch, tuple | list | Mapping)):
            raise SettingError(f"{form}; one of them is a {type(batch).__name__}.")
        yield (batch,) if is_array else batch
    if batch is None:
        raise SettingError(f"There is no batch to train on. {form}.")


def _require_same_draws(
    policy: Policy, optimizer: Optimizer, sides: Sequence["_Side"], pairing: Pairing
) -> None:
    """A tensor's draws follow from its place among those of its shape, so a port may differ there and be right."""
    if policy.rounding != "stochastic" and optimizer.moments == "float32":
        return
    backends = [side.subject.state.backend for side in sides]
    ours, theirs = (
        {(p.source, p.part): site for parts in sites_of(b.weights, b.pieces()).values() for p, site in parts}
        for b in backends
    )
    for pair in pairing.pairs:
        is_changed = changes_of(pair.source) or changes_of(pair.target)
        if is_changed or ours.get((pair.source.source, pair.source.part)) != theirs.get(
            (pair.target.source, pair.target.part)
        ):
            raise SettingError(
                f"Stochastic rounding would draw other numbers for {label(pair.source)} than for its counterpart, "
                "since the models define their layers in another order or lay them out differently. Check the port "
                "with float32 moments and another rounding."
            )


# The runs


@contextlib.contextmanager
def _noting(side: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"check_port was running {side}.")
        raise


class _Side:
    def __init__(self, name: str, amp: MixedPrecision, loss_fn: Callable[..., Any]) -> None:
        self.name, self.subject, self._amp, self._loss_fn = name, Subject(amp, "check_port"), amp, loss_fn

    def _arguments(self, batch: Any) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """They are given to the backend as a batch, since it may have to know a pass's inputs."""
        tensors = self.subject.tensors(batch)
        return ((), tensors) if isinstance(tensors, Mapping) else (tensors, {})

    def _loss(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        return self._loss_fn(*args, **keywords)

    def watch(self, batch: Any, step: int = 1, keep: int | None = None) -> Watched:
        forward = with_extras(self._loss)
        with _noting(self.name):
            return watch(
                self.subject.state.backend,
                lambda *given: forward(*given)[0],
                self._arguments(batch),
                self._amp.policy,
                step=step,
                keep=keep,
            )

    def step(self, batch: Any) -> dict[str, Array]:
        """Train, and return the tensors from before."""
        before = self.subject.state.read(self.subject.state.names())
        with _noting(self.name):
            self._amp.step(self._loss, *self._arguments(batch))
        return before

    @contextlib.contextmanager
    def recorded(self, views: Sequence[Piece], folder: str) -> Iterator[RunCursor]:
        """Record the tensors as the pairing sees them, and read the steps as they are written."""
        path = os.path.join(folder, self.name)
        with record_views(self._amp, path, views), open(path, "rb") as file:
            recording = Recording(f"{self.name} ({self.subject.framework})", file)
            yield RunCursor(recording, list(range(len(views))), ())


# The verdict


def _locate(
    found: Difference, sides: Sequence[_Side], batch: Any, pairing: Pairing, runs: Sequence[RunCursor]
) -> None:
    """Run the step's forward pass again with every layer in view, and put what that shows into `found`."""
    (a, b), step = sides, found.step
    seen = SideBySide(a.watch(batch, step), b.watch(batch, step), pairing, _TOLERANCE)
    locator = Locator(seen, SIDES, lambda index: a.watch(batch, step, index).kept)
    has_fault = seen.fault is not None and not seen.fault.is_doubtful
    has_fault |= bool(seen.ours.results and seen.theirs.results) and seen.result_gap > _TOLERANCE
    if found.stage == "update" or (found.stage == "gradient" and not has_fault):
        found.cause = later_cause(found, seen, runs) or found.cause
        return
    evidence = found.why = found.why.partition("; to find the layer")[0]
    if not (seen.ours.calls and seen.theirs.calls):
        if seen.ours.calls or seen.theirs.calls:  # Otherwise the backend shows no layers.
            found.cause = f"the loss function of {SIDES[bool(seen.ours.calls)]} never calls that model"
        return
    if locator.gives_same_outputs:
        is_multiple = "as a sum is to a mean" in evidence
        found.stage, found.tensor, found.tensor_in_b = "forward", None, None
        found.cause = (
            found.cause if is_multiple else "the loss functions differ, since the models' outputs agree"
        )
        found.why = f"{evidence}; the models' outputs hold the same values"
        return
    found.cause, found.tensor, found.tensor_in_b = locator.cause()
    found.stage, found.is_rounding, found.why = "forward", False, locator.evidence()
    if seen.fault is not None:
        ours, theirs = seen.fault.outputs
        statistic, found.a, found.b = ours.clearest(theirs)
        found.what = f"the {statistic} of the output of {named(seen.fault.ours[0].name)}"


def _describe(result: Comparison, sides: Sequence[_Side], pairing: Pairing) -> None:
    """Call the runs by their names in the cause, and replace the notes on recordings with those on the pairing."""
    if result.difference is not None:
        both = r" in the original and \1 in the port"
        result.difference.cause = re.sub(r" in A and (.+?) in B\b", both, result.difference.cause)
    result.notes = [note for note in result.notes if note.startswith("Weights that were not checked")]
    result.notes += [] if result.matches else differences(pairing, has_run=True, sides=SIDES)
    if moved := [
        label(pair.source) for pair in pairing.pairs if pair.by == "example" and changes_of(pair.source)
    ]:
        result.notes.append(
            f"The port stores {', '.join(moved[:4])} in another order, which the copy has allowed for."
        )
    if result.inconclusive is not None:
        result.notes.append(
            "Nothing was proved. Check the loss and the batches, or give a policy with a lower loss scale."
        )
