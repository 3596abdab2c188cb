"""Checks the options of `ampbridge verify`, and turns them into the jobs to run."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ampbridge.backend.discovery import is_installed, lacking_modules, plugins
from ampbridge.equivalence.text import tokenize
from ampbridge.equivalence.worker import Job
from ampbridge.equivalence.workloads import DEFAULT_STEPS, VARIANTS, Case, make_workload
from ampbridge.files.text import read_text
from ampbridge.spec import checks
from ampbridge.spec.errors import PluginError, SettingError
from ampbridge.spec.formats import FORMATS, dtype_name
from ampbridge.spec.policy import ARITHMETICS, LEVELS
from ampbridge.training.features import needed

TEXT_BYTES = 2**22
"""How much of a user's text is trained on."""


@dataclass(frozen=True)
class Selection:
    """The options of `ampbridge verify`. An empty list means the default, or everything if `full` is set.

    Args:
        backends: The backends to run.
        modes: The execution modes to run.
        workloads: The models to train.
        dtypes: The types to train in.
        levels: The levels, of `O1` and `O2`.
        arithmetics: The arithmetics, of `exact` and `native`.
        steps: The number of steps, in place of each workload's default.
        text: The path of a text for `bert` to train on.
        full: Whether to run the whole matrix, with optimising compilers.
        variants: The roundings without masters and the FP8 recipes to run, in place of the plain policy.
    """

    backends: Sequence[str] = ()
    modes: Sequence[str] = ()
    workloads: Sequence[str] = ()
    dtypes: Sequence[str] = ()
    levels: Sequence[str] = ()
    arithmetics: Sequence[str] = ()
    steps: int | None = None
    text: str | None = None
    full: bool = False
    variants: Sequence[str] = ()


@dataclass
class Plan:
    """The work that a selection comes to.

    Args:
        cases: The cases to compare.
        jobs: One job for each backend and mode.
        notes: Sentences on what is left out, and why.
        asked_modes: The modes that the user named. One of these is never left out.
        refused: The modes that `verify` left out because their release cannot offer them, each with why.
    """

    cases: list[Case]
    jobs: list[Job]
    notes: list[str]
    asked_modes: Sequence[str] = ()
    refused: dict[str, str] = field(default_factory=dict)


def make_plan(selection: Selection) -> Plan:
    """Check a selection and plan its jobs.

    Args:
        selection: The user's options.

    Returns:
        A plan in which every case has at least two runs.

    Raises:
        SettingError: An option is wrong, or there is nothing to compare.
        PluginError: A backend that was asked for cannot be used, or none is installed.
    """
    cases, notes = _cases(selection), list[str]()
    text = None if selection.text is None else _users_text(selection.text, cases)
    pairs = _modes(selection, _backends(selection, notes))
    offered = {backend: plugins().workloads[backend].names for backend, _ in pairs}
    for workload in dict.fromkeys(case.workload for case in cases):
        able = [f"{backend} {mode}" for backend, mode in pairs if workload in offered[backend]]
        notes += [f"{name} has no model for {workload}." for name in offered if workload not in offered[name]]
        if len(able) < 2:
            cases = [case for case in cases if case.workload != workload]
            if selection.workloads or not cases:
                raise SettingError(
                    f"There is nothing to compare: {workload} would run in {able[0] if able else 'no mode'} "
                    "alone. Select two modes or more, or install another framework."
                )
    for case in [case for case in cases if case.variant]:
        lacking = [name for name in offered if case.workload in offered[name] and not _serves(name, case)]
        notes += [
            note for name in lacking if (note := f"{name} does not support {case.variant}.") not in notes
        ]
        if sum(_serves(backend, case) for backend, _ in pairs) < 2:
            if selection.variants:
                raise SettingError(
                    f"There is nothing to compare: fewer than two modes support {case.variant}."
                )
            cases.remove(case)
    own = {name: [case for case in cases if _serves(name, case)] for name in offered}
    jobs = [Job(name, mode, own[name], text, selection.full) for name, mode in pairs if own[name]]
    if idle := set(selection.backends) - {job.backend for job in jobs}:
        raise SettingError(f"The backend {min(idle)!r} has no model for the selected workloads.")
    return Plan(cases, jobs, notes, selection.modes)


def _cases(selection: Selection) -> list[Case]:
    def chosen(name: str, given: Sequence[str], known: Sequence[str], default: Sequence[str]) -> list[str]:
        words = given or (known if selection.full else default)
        return list(dict.fromkeys(checks.choice(f"--{name}", word, known) for word in words))

    workloads = chosen("workload", selection.workloads, list(DEFAULT_STEPS), ["bert", "linear"])
    if selection.steps is not None:
        checks.integer("--steps", selection.steps, least=1)
    matrix = itertools.product(
        workloads,
        chosen("dtype", [dtype_name(word) for word in selection.dtypes], list(FORMATS), ["float16"]),
        chosen("level", [word.upper() for word in selection.levels], LEVELS, ["O2"]),
        chosen("arithmetic", selection.arithmetics, ARITHMETICS, ["exact"]),
    )
    plain = [
        Case(workload, dtype, level, arithmetic, selection.steps or DEFAULT_STEPS[workload])
        for workload, dtype, level, arithmetic in matrix
        # Only a half type makes the levels differ.
        if FORMATS[dtype].is_half or level != "O1" or selection.levels or not selection.full
    ]
    variants = chosen("variant", selection.variants, VARIANTS, [])
    able = [c for c in plain if FORMATS[c.dtype].is_half and (c.level, c.arithmetic) == ("O2", "exact")]
    if selection.variants and not able:
        raise SettingError("--variant needs a half dtype, the level O2 and the arithmetic exact.")
    if not selection.variants:  # These two have all that a variant touches, and keep the whole matrix short.
        able = [
            case for case in able if (case.workload, case.dtype) in (("bert", "bfloat16"), ("mlp", "float16"))
        ]
    varied = [
        replace(c, variant=variant, steps=selection.steps or min(c.steps, 20))
        for c in able
        for variant in variants
    ]
    return varied if selection.variants else plain + varied


def _serves(backend: str, case: Case) -> bool:
    workload, found = make_workload(replace(case, steps=1)) if case.variant else None, plugins()
    features = () if workload is None else needed(workload.policy, [workload.optimizer])
    return case.workload in found.workloads[backend].names and all(
        f in found.frameworks[backend].features for f in features
    )


def _users_text(path: str, cases: Sequence[Case]) -> str:
    if all(case.workload != "bert" for case in cases):
        raise SettingError("--text is for the bert workload, which is not selected.")
    text = read_text(path, limit=TEXT_BYTES, truncate=True)
    tokenize(text)  # A text that is too short is refused now, and not once in every process.
    return text


def _backends(selection: Selection, notes: list[str]) -> list[str]:
    found = plugins()
    for name in selection.backends:
        if name not in found.frameworks or not is_installed(found.frameworks[name]):
            found.loaded(name)  # It raises, with the cause and the cure.
        if name not in found.workloads:
            raise PluginError(f"The plugin {name!r} has no models for verify: it lacks ampbridge_workloads.")
        if lacking := lacking_modules(found.workloads[name]):
            install = found.frameworks[name].install
            raise PluginError(f"The models of {name!r} need {' and '.join(lacking)}. Install with: {install}")
    if selection.backends:
        return list(dict.fromkeys(selection.backends))
    notes += found.broken.values()
    names = []
    for name, framework in found.frameworks.items():
        if not is_installed(framework):
            notes.append(f"{name} is not installed ({framework.install}).")
        elif name not in found.workloads:
            notes.append(f"{name} has no models for verify.")
        elif lacking := lacking_modules(found.workloads[name]):
            notes.append(f"{name}'s models need {' and '.join(lacking)} ({framework.install}).")
        else:
            names.append(name)
    if not names:
        raise PluginError(f"There is nothing to compare: no framework is installed. {' '.join(notes)}")
    return names


def _modes(selection: Selection, backends: Sequence[str]) -> list[tuple[str, str]]:
    pairs = [(name, mode) for name in backends for mode in plugins().frameworks[name].modes]
    for mode in selection.modes:
        checks.choice(f"--mode, for {' and '.join(backends)},", mode, dict.fromkeys(m for _, m in pairs))
    pairs = [(name, mode) for name, mode in pairs if not selection.modes or mode in selection.modes]
    for name in set(selection.backends) - {name for name, _ in pairs}:
        modes = ", ".join(plugins().frameworks[name].modes)
        raise SettingError(f"--mode selects none of the modes of {name}, which are {modes}.")
    return pairs
