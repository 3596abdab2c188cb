"""The release's public names that cannot be imported without their framework."""

from release.pins import PUBLIC_NAMES, assert_none, pinned
from release.public_api import breaks, describe


def test_the_keras_and_paddle_trainers():
    assert_none(breaks(pinned("api-frameworks"), describe(PUBLIC_NAMES["frameworks"])))
