"""Short names for the plugin's fixtures, and the reasons for which a test may be skipped."""

from collections.abc import Generator

import pytest

from ampbridge.backend.kit import NoChanges, NoOwnOptimizers
from ampbridge.backend.refusals import NoBackward
from ampbridge.conformance.harness import Harness
from ampbridge.training.features import NotDeclared


@pytest.fixture
def harness(ampbridge_rig: Harness) -> Harness:
    """In every mode."""
    return ampbridge_rig


@pytest.fixture
def eager(ampbridge_eager_rig: Harness) -> Harness:
    """In the eager mode only: for the parts of a step, and for what the host alone does."""
    return ampbridge_eager_rig


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call() -> Generator[None, object, object]:
    try:
        return (yield)
    except NoOwnOptimizers:
        pytest.skip("the framework has no optimizers of its own")
    except NoChanges:
        pytest.skip("models cannot change in this mode")
    except NotDeclared as error:
        pytest.skip(str(error))
    except NoBackward:
        pytest.skip("the framework differentiates functions, and has no amp.backward")
