"""A backend written against the release, and never changed since, still works."""

from release import installed
from release.pins import FROZEN_TUTORIAL, assert_none, differences, pinned, source_digest


def test_the_copy_is_unchanged():
    assert source_digest(FROZEN_TUTORIAL) == pinned("tutorial-source")["sha256"]


def test_it_passes_verify_with_the_same_losses():
    assert_none(differences(pinned("tutorial-verify"), installed.verify(), "verify"))


def test_it_passes_every_conformance_test_that_it_passed():
    assert_none(differences(pinned("tutorial-conformance"), installed.conformance(), "conformance"))
