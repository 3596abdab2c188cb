"""The `ampbridge` command. Each subcommand is a module with `add_options` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import ampbridge
from ampbridge.cli import backends, compare, verify
from ampbridge.spec.checks import printable
from ampbridge.spec.errors import AmpError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # It may quote a file's name.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line.

    Args:
        arguments: The words after `ampbridge`. The default is `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success or a match, 1 for a difference, 2 for input that cannot be used, and 130
        after Ctrl-C.
    """
    parser = _Parser(prog="ampbridge", description=ampbridge.__doc__)
    parser.add_argument("--version", action="version", version=f"ampbridge {ampbridge.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (backends, verify, compare):
        name = command.__name__.rpartition(".")[2]
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_options(subparser)
        subparser.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except AmpError as error:
        print(f"ampbridge: {printable(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
