"""The release's public names, command line and packaging still serve a program written against them."""

from ampbridge.cli import main
from release.pins import PUBLIC_NAMES, assert_none, pinned
from release.public_api import breaks, describe, describe_command, describe_package
from support import ROOT


def test_functions_classes_and_interfaces():
    assert_none(breaks(pinned("api-core"), describe(PUBLIC_NAMES["core"])))


def test_subcommands_and_flags():
    assert_none(breaks(pinned("api-command"), describe_command(main)))


def test_entry_points_extras_and_modes():
    assert_none(breaks(pinned("api-package"), describe_package(ROOT / "pyproject.toml")))
