import sys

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


@pytest.fixture(autouse=True)
def _short_operator_stacks(monkeypatch):
    """Paddle stores the call stack with each operator of a program, and pytest's is deep."""
    monkeypatch.setattr(sys, "tracebacklimit", 12, raising=False)
