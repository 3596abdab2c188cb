"""Find the first place where two recordings or loss logs differ."""

import argparse
import os
from typing import Any

from ampbridge.cli import terminal
from ampbridge.comparison.compare import compare_files
from ampbridge.comparison.logs.columns import LogOptions
from ampbridge.comparison.report.page import comparison_page
from ampbridge.comparison.report.verdict import comparison_json, verdict_lines
from ampbridge.files.text import write_text
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.formats import dtype_name


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add this subcommand's arguments to `parser`."""
    parser.epilog = "Exit status: 0 for a match, 1 for a difference, 2 for input that cannot be used."
    parser.add_argument("a", metavar="A", help="a file from ampbridge.record, or a log in CSV or JSON")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--json", metavar="FILE", help="also write the result as data")
    parser.add_argument("--html", metavar="FILE", help="also write a page with the curves and the tensors")
    parser.add_argument("--dtype", help="the type whose rounding to allow; default: as recorded, or float16")
    parser.add_argument("--tolerance", type=float, metavar="X", help="allow this relative gap in the losses")
    repeatable: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--pair", **repeatable, metavar="A=B", help="pair a layer of A with B's; repeatable")
    logs = parser.add_argument_group("logs", "Give a column twice where the two files name it differently.")
    logs.add_argument("--loss-column", **repeatable, metavar="NAME", help="the column that holds the loss")
    logs.add_argument("--step-column", **repeatable, metavar="NAME", help="`none` numbers the rows")
    logs.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")


def run(options: argparse.Namespace) -> int:
    """Compare the two files and print the verdict. Return 0 for a match and 1 for a difference."""
    terminal.require_writable(options.json, options.html)
    taken = {os.path.realpath(options.a), os.path.realpath(options.b)}
    for path in filter(None, (options.json, options.html)):
        if os.path.realpath(path) in taken:
            raise SettingError(f"{path} is named twice, and would be overwritten. Choose another name.")
        taken.add(os.path.realpath(path))
    if options.tolerance is not None:
        checks.number("--tolerance", options.tolerance, least=0)
    result = compare_files(
        options.a,
        options.b,
        LogOptions(options.loss_column, options.step_column, options.decimal),
        dtype=None if options.dtype is None else dtype_name(options.dtype),
        tolerance=options.tolerance,
        mapping=_mapping(options.pair),
    )
    terminal.say(f"A is {options.a}", f"B is {options.b}", *result.notes, "", *verdict_lines(result))
    if options.json is not None:
        terminal.write_json(options.json, comparison_json(result))
    if options.html is not None:
        write_text(options.html, comparison_page(result))
    return 0 if result.matches else 1


def _mapping(pairs: list[str]) -> dict[str | None, Any]:
    """Convert `--pair` options to the mapping that `copy_weights` takes. `A=` and `=B` leave a layer out."""
    mapping: dict[str | None, Any] = {}
    for pair in pairs:
        ours, sign, theirs = map(str.strip, pair.partition("="))
        if not sign:
            raise SettingError("--pair needs a name from each run, as in --pair encoder.norm=layer_norm.")
        if ours:
            mapping[ours] = theirs or None
        else:
            mapping.setdefault(None, []).append(theirs)
    return mapping
