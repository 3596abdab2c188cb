"""A plugin author's own tests, which use the fixtures of ampbridge's pytest plugin."""

from ampbridge.backend import Kit


def test_the_fixtures_for_every_mode(ampbridge_rig, ampbridge_mode):
    assert isinstance(ampbridge_rig.kit, Kit)
    assert ampbridge_mode == ("tiny", ampbridge_rig.kit.mode)


def test_the_fixtures_for_the_eager_mode(ampbridge_eager_rig, ampbridge_eager_mode):
    assert isinstance(ampbridge_eager_rig.kit, Kit)
    assert ampbridge_eager_mode == ("tiny", ampbridge_eager_rig.kit.mode) == ("tiny", "eager")
