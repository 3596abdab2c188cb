import paddle
import pytest

from ampbridge_paddle.testing import programs


@pytest.fixture(params=["dygraph", "static", "pir", "to_static"])
def mode(request):
    with programs.entered(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _seeded():
    paddle.seed(0)
