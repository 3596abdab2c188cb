"""Train the same models on every backend and mode, and compare them step by step."""

import argparse
from collections.abc import Sequence

from rich.console import Console
from rich.progress import Progress

from ampbridge.cli import terminal
from ampbridge.comparison.report.page import collection_page
from ampbridge.comparison.report.verdict import format_value
from ampbridge.equivalence.plan import Selection, make_plan
from ampbridge.equivalence.verdicts import Verdict
from ampbridge.equivalence.verify import passed, verdicts_json, verify
from ampbridge.files.text import write_text
from ampbridge.spec.checks import printable
from ampbridge.spec.formats import FORMATS

_LISTS = {
    "backend": "default: all that are installed",
    "mode": "default: all; `ampbridge backends` lists them",
    "workload": "bert, conv, dropout, linear, mlp; default: bert and linear",
    "dtype": f"{', '.join(FORMATS)}; default: float16",
    "level": "O1, O2 (default)",
    "arithmetic": "exact (default), native",
    "variant": "kahan, stochastic, tensorwise, rowwise, mx; default: none",
}


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add this subcommand's arguments to `parser`."""
    parser.epilog = "A list may be given with spaces, with commas, or by repeating its option."
    for name, text in _LISTS.items():
        parser.add_argument(f"--{name}", action="extend", nargs="+", default=[], metavar="NAME", help=text)
    parser.add_argument(
        "--steps", type=int, metavar="N", help="default: bert 100, conv and mlp 40, dropout 20, linear 4"
    )
    parser.add_argument("--text", metavar="FILE", help="train bert on this text")
    parser.add_argument("--json", metavar="FILE", help="also write every run's losses, skips and scales")
    parser.add_argument("--html", metavar="FILE", help="also write a page with each run beside its baseline")
    parser.add_argument("--full", action="store_true", help="the whole matrix, with optimising compilers")


def run(options: argparse.Namespace) -> int:
    """Train the selected runs and print their table. Return 0 if all agree and 1 if not."""
    lists = {
        f"{name}s": [word.strip() for words in getattr(options, name) for word in words.split(",")]
        for name in _LISTS
    }
    terminal.require_writable(options.json, options.html)
    plan = make_plan(Selection(**lists, steps=options.steps, text=options.text, full=options.full))
    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Training", total=sum(case.steps for job in plan.jobs for case in job.cases))
        verdicts = verify(plan, lambda: progress.advance(task))
    _print_table(verdicts)
    refused = dict(sorted(plan.refused.items()))
    lines = [*plan.notes, *(f"Left out: {why}" for why in refused.values())]
    lines += [*(verdict.fault for verdict in verdicts if verdict.fault), _summary(verdicts)]
    terminal.say(*lines)
    if options.json is not None:
        terminal.write_json(options.json, verdicts_json(verdicts) | ({"refused": refused} if refused else {}))
    if options.html is not None:
        others = [verdict for verdict in verdicts if not verdict.is_baseline]
        runs = [(f"{v.run.name}, {v.run.case}", v.comparison) for v in others if v.comparison]
        write_text(options.html, collection_page("ampbridge verify", lines, runs))
    return 0 if passed(verdicts) else 1


def _print_table(verdicts: Sequence[Verdict]) -> None:
    figures = ("steps", "skips", "first loss", "last loss")
    table = terminal.table("case", "backend and mode", *figures, "result", right=figures)
    for index, verdict in enumerate(verdicts):
        run = verdict.run
        opens = index == 0 or verdicts[index - 1].run.case != run.case
        if opens and index:
            table.add_section()
        name = printable(f"{run.name} ({run.note})" if run.note else run.name)
        counts = str(len(run.losses)), str(sum(run.skipped))
        ends = (format_value(run.losses[end]) if run.losses else "" for end in (0, -1))
        style = "red" if verdict.fault else None
        table.add_row(str(run.case) if opens else "", name, *counts, *ends, _result(verdict), style=style)
    terminal.console().print(table)


def _result(verdict: Verdict) -> str:
    if verdict.fault is not None:
        return "FAILED" if verdict.run.error else "DIFFERS"
    if verdict.is_baseline:
        return "baseline"
    if verdict.run.case.arithmetic == "exact":
        return "identical"
    return f"gap {verdict.loss_gap:.1e}, {verdict.share_of_bound:.0%} of bound"


def _summary(verdicts: Sequence[Verdict]) -> str:
    runs = [verdict for verdict in verdicts if verdict.run.mode != "reference"]
    if not passed(verdicts):
        return f"No match: {sum(verdict.fault is not None for verdict in runs)} of {len(runs)} runs are at fault."
    how = sorted({verdict.comparison.standard for verdict in runs if verdict.comparison})
    modes = len({verdict.run.name for verdict in runs})
    return f"Match: {len(runs)} runs in {modes} modes agree at every step, {' or '.join(how)}."
