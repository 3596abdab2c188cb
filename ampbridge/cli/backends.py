"""List each plugin, its framework's version, its modes, and how half precision runs here."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

from ampbridge.backend.discovery import is_installed, plugins, refused_modes
from ampbridge.backend.releases import ReleaseTooOld
from ampbridge.cli import terminal
from ampbridge.spec.checks import printable
from ampbridge.spec.formats import HALF_TYPES


def add_options(parser: argparse.ArgumentParser) -> None:
    """Add nothing to `parser`, since this subcommand has no options."""


def run(options: argparse.Namespace) -> int:
    """Print the table of backends, and return the exit status, which is always 0."""
    table = terminal.table("backend", "version", "modes", *HALF_TYPES)
    notes = list(plugins().broken.values())
    for name, framework in plugins().frameworks.items():
        version, halves, refused = "not installed", [], {}
        if not is_installed(framework):
            notes.append(f"Install {name} with: {framework.install}")
        else:
            try:
                with _silenced():
                    version = plugins().loaded(name).version()
                    refused = refused_modes(framework)
                    kernels = [framework.has_half_kernels(dtype) for dtype in HALF_TYPES]
                halves = ["native" if has else "emulated" for has in kernels]
            except Exception as error:
                version = "too old" if isinstance(error, ReleaseTooOld) else "cannot load"
                notes.append(str(error))
        notes += refused.values()
        modes = ", ".join(mode for mode in framework.modes if mode not in refused)
        table.add_row(*map(printable, (name, version, modes, *halves)))
    for name in plugins().broken:
        table.add_row(printable(name), "broken")
    terminal.console().print(table)
    terminal.say(*notes)
    return 0


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Drop what a framework prints as it starts. Its C++ side writes straight to the descriptors."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "w") as nowhere:
            for descriptor in saved:
                os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)
