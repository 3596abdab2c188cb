"""Every built-in layer that a framework shares with torch gives torch's bits under `exact`."""

import numpy as np
import pytest

from ampbridge import copy_weights
from porting.frameworks.layers import keras_cases, paddle_cases
from porting.frameworks.layers.cases import InKeras, InPaddle, original_of, sides

PORTS = {"keras": (InKeras, keras_cases.CASES), "paddle": (InPaddle, paddle_cases.CASES)}
GRAPHS = {"keras": "graph", "paddle": "to_static"}
LONG = pytest.mark.long


def cases(differs):
    return [
        pytest.param(name, case, id=f"{name}-{case.id}", marks=[LONG] if case.long else [])
        for name, (_, listed) in PORTS.items()
        for case in listed
        if case.differs == differs
    ]


def gap(a, b):
    return np.abs(a - b).max() / np.abs(a).max() if a.shape == b.shape else np.inf


@pytest.mark.parametrize(
    ("dtype", "level", "in_graph"),
    [
        ("float16", "O2", False),
        pytest.param("bfloat16", "O1", False, marks=LONG),
        pytest.param("float16", "O1", True, marks=LONG),
    ],
)
@pytest.mark.parametrize(("name", "case"), cases(differs=False))
@pytest.mark.filterwarnings("ignore::ampbridge.AmpWarning")
def test_a_shared_layer_gives_the_same_bits(name, case, dtype, level, in_graph):
    original, port = sides(case, PORTS[name][0])
    expected = original.forward()
    assert gap(expected, port.forward()) < 1e-11
    mode = GRAPHS[name] if in_graph else None
    assert port.train(expected.shape, dtype, level, mode) == original.train(expected.shape, dtype, level)
    copied = original_of(case).model
    copy_weights(port.model, copied, case.mapping and {to: of for of, to in case.mapping.items()})
    for (key, ours), theirs in zip(
        original.model.state_dict().items(), copied.state_dict().values(), strict=True
    ):
        assert not ours.is_floating_point() or ours.equal(theirs), key


@pytest.mark.parametrize(("name", "case"), cases(differs=True))
def test_a_layer_that_the_docs_call_different_is_so(name, case):
    original, port = sides(case, PORTS[name][0])
    assert case.note
    assert gap(original.forward(), port.forward()) > 1e-7
