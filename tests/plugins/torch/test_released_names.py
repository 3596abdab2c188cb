"""The pins of tests/release that need Lightning, which only this folder's environment has."""

from release import lightning_scenario
from release.pins import PUBLIC_NAMES, assert_none, differences, pinned
from release.public_api import breaks, describe


def test_the_lightning_plugin_keeps_its_names():
    assert_none(breaks(pinned("api-lightning"), describe(PUBLIC_NAMES["lightning"])))


def test_a_trainers_checkpoint_resumes_with_the_same_bits():
    assert_none(differences(pinned("resumed-lightning"), lightning_scenario.resume()))
