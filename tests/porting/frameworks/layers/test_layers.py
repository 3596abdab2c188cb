"""Every built-in layer that a framework shares with torch gives torch's bits under `exact`."""

import numpy as np
import pytest

from ampbridge import copy_weights
from porting.frameworks.layers import jax_cases, keras_cases, paddle_cases, page, release
from porting.frameworks.layers.cases import InKeras, InPaddle, original_of, sides
from porting.frameworks.layers.jax_models import InEquinox, InLinen, InNnx

PORTS = {
    "keras": (InKeras, keras_cases.CASES),
    "paddle": (InPaddle, paddle_cases.CASES),
    "nnx": (InNnx, jax_cases.NNX),
    "equinox": (InEquinox, jax_cases.EQUINOX),
    "linen": (InLinen, jax_cases.LINEN),
}
GRAPHS = {"keras": "graph", "paddle": "to_static", "nnx": "jit", "equinox": "jit", "linen": "jit"}
LONG, LACKING = pytest.mark.long, pytest.mark.skip(reason="The installed release lacks it.")
RELEASED = release.recorded()


def cases(differs):
    return [
        pytest.param(
            name, case, id=f"{name}-{case.id}", marks=[LONG] * case.long + [LACKING] * (not case.available)
        )
        for name, (_, listed) in PORTS.items()
        for case in listed
        if case.differs == differs
    ]


def backwards(entry):
    source, target = entry
    return (target, source) if isinstance(target, str) else (target[0], (source, *target[1:]))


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
    if level == "O2" and name == "paddle" and original.inputs[0].is_floating_point():
        assert gap(original.gradient(expected.shape), port.gradient(expected.shape)) < 1e-11
    steps = original.train(expected.shape, dtype, level)
    assert port.train(expected.shape, dtype, level, GRAPHS[name] if in_graph else None) == steps
    copied = original_of(case).model
    copy_weights(port.model, copied, case.mapping and dict(map(backwards, case.mapping.items())))
    for (key, ours), theirs in zip(
        original.model.state_dict().items(), copied.state_dict().values(), strict=True
    ):
        assert not ours.is_floating_point() or ours.equal(theirs), key


@pytest.mark.parametrize(("name", "case"), cases(differs=True))
def test_a_layer_that_the_docs_call_different_is_so(name, case):
    original, port = sides(case, PORTS[name][0])
    assert case.note
    assert gap(original.forward(), port.forward()) > 1e-7


@pytest.mark.parametrize(("name", "case"), [case for case in cases(differs=False) if case.id in RELEASED])
@pytest.mark.filterwarnings("ignore::ampbridge.AmpWarning")
def test_a_layer_that_was_identical_in_the_release_keeps_its_bits(name, case):
    assert release.steps_of(original_of(case)) == RELEASED[f"{name}-{case.id}"]


def test_each_case_has_a_name_of_its_own():
    names = [case.id for case in (*cases(differs=False), *cases(differs=True))]
    assert len(set(names)) == len(names)
    assert RELEASED.keys() <= set(names)
    assert {f"paddle-{name}" for name in paddle_cases.SHORT} <= set(names)
    assert set(names) >= jax_cases.QUICK


def test_the_page_of_layers_is_current():
    assert page.PAGE.read_text() == page.text(), page.__doc__
