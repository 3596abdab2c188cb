"""Find the first place where two recordings or loss logs part."""

import argparse
from pathlib import Path
from typing import Any

from ampbridge.cli import terminal
from ampbridge.comparison.files import compare_files
from ampbridge.comparison.logs import LogOptions
from ampbridge.comparison.page import comparison_page
from ampbridge.spec import checks
from ampbridge.spec.errors import SettingError
from ampbridge.spec.policy import dtype_name


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 for a match, 1 for a difference, 2 for input that cannot be used."
    parser.add_argument("a", metavar="A", help="a file from ampbridge.record, or a log in CSV or JSON lines")
    parser.add_argument("b", metavar="B", help="another")
    parser.add_argument("--json", metavar="FILE", help="also write the result as data")
    parser.add_argument("--html", metavar="FILE", help="also write a page with the curves and the tensors")
    parser.add_argument(
        "--dtype", help="the type whose rounding is allowed; default: as recorded, or float16"
    )
    parser.add_argument("--tolerance", type=float, metavar="X", help="allow this relative gap in the losses")
    parser.add_argument(
        "--pair",
        action="append",
        default=[],
        metavar="A=B",
        help="pair a layer of A with one of B; repeatable",
    )
    logs = parser.add_argument_group("logs", "Give a column twice where the two files name it differently.")
    logs.add_argument("--loss-column", action="append", default=[], metavar="NAME")
    logs.add_argument(
        "--step-column", action="append", default=[], metavar="NAME", help="`none` numbers the rows"
    )
    logs.add_argument("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")


def run(options: argparse.Namespace) -> int:
    taken = {Path(options.a).resolve(), Path(options.b).resolve()}
    for path in (options.json, options.html):
        terminal.require_writable(path)
        if path is not None:
            if Path(path).resolve() in taken:
                raise SettingError(f"{path} is named twice, and would be overwritten. Choose another name.")
            taken.add(Path(path).resolve())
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
    for line in [f"A is {options.a}", f"B is {options.b}", *result.notes, "", *result.verdict()]:
        terminal.say(line)
    if options.json is not None:
        terminal.write_json(options.json, result.as_json())
    if options.html is not None:
        terminal.write_text(options.html, comparison_page(result))
    return 0 if result.matches else 1


def _mapping(pairs: list[str]) -> dict[str | None, Any]:
    """`A=` and `=B` leave a layer out."""
    mapping: dict[str | None, Any] = {}
    for pair in pairs:
        ours, sign, theirs = pair.partition("=")
        if not sign:
            raise SettingError("--pair needs a name from each run, as in --pair encoder.norm=layer_norm.")
        if ours:
            mapping[ours] = theirs or None
        else:
            mapping.setdefault(None, []).append(theirs)
    return mapping
