import numpy as np
import pytest

from ampbridge import Policy, SettingError
from ampbridge.conformance.harness import assert_same_state


def test_weights_and_buffers_are_read_and_written_by_name(harness):
    run = harness.network(Policy("float16", level="O2"))
    state = run.amp.model_state
    assert state.names() == [*run.amp.trainable_names, "norm.mean", "norm.variance"]
    assert sorted(piece.source for piece in state.pieces()) == sorted(state.names())
    assert not state.is_sharded
    with pytest.raises(SettingError, match="no tensor 'head.bais'"):
        state.read(["head.bais"])
    new = {"head.bias": np.float32([1, 1 + 2**-20]), "norm.mean": np.arange(6, dtype=np.float32)}
    state.write(new)
    assert_same_state(state.read(new), new)
    assert run["head.bias"] == [1, 1 + 2**-20]
    assert harness.kit.statistics(run.model)[0].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("name", "cause"), [("head.bais", "Did you mean 'head.bias'"), ("head.bias", r"shape \(2,\), not \(3,\)")]
)
def test_a_wrong_name_or_shape_is_refused_and_nothing_is_written(harness, name, cause):
    amp = harness.network(Policy("float16")).amp
    before = amp.state_dict()
    with pytest.raises(SettingError, match=cause):
        amp.model_state.write({"first.bias": np.zeros(6, np.float32), name: np.zeros(3, np.float32)})
    assert_same_state(amp.state_dict(), before)
