"""Short names for the plugin's fixtures."""

import pytest

from ampbridge.conformance.rig import Rig


@pytest.fixture
def rig(ampbridge_rig: Rig) -> Rig:
    """In every mode."""
    return ampbridge_rig


@pytest.fixture
def eager(ampbridge_eager_rig: Rig) -> Rig:
    """In the eager mode only: for the parts of a step, and for what the host alone does."""
    return ampbridge_eager_rig
