"""The one pin of tests/release that needs Lightning, which only this folder's environment has."""

from release.pins import PUBLIC_NAMES, assert_none, pinned
from release.public_api import breaks, describe


def test_the_lightning_plugin():
    assert_none(breaks(pinned("api-lightning"), describe(PUBLIC_NAMES["lightning"])))
