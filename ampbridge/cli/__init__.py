"""The `ampbridge` command. Exit status: 0 for a match, 1 for a difference, 2 for unusable input."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ampbridge.cli import backends, compare, verify
from ampbridge.cli.terminal import printable
from ampbridge.spec.errors import AmpError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="ampbridge", description="Mixed-precision training that means the same thing everywhere."
    )
    parser.add_argument("--version", action="version", version=f"ampbridge {version('ampbridge')}")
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
        print(f"ampbridge: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
