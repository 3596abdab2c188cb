"""Modes that a backend does not have, or that the installed release of its framework cannot offer."""

import pytest

from ampbridge import AmpError, Policy
from ampbridge.backend.discovery import plugins


def test_a_mode_that_cannot_be_had_is_refused_by_name(eager):
    run = eager.dictated(Policy("float16"))
    with pytest.raises(AmpError):
        run.amp.compile(run.loss_fn, "no such mode")
    framework = plugins().loaded(run.amp.framework)
    for mode in framework.unavailable_modes():
        assert mode in framework.modes[1:]
        with pytest.raises(AmpError, match=repr(mode)):
            run.amp.compile(run.loss_fn, mode)
