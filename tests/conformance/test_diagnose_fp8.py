"""`amp.diagnose` under FP8. The reference for a layer's error is that layer in the run itself."""

import numpy as np
import pytest

from ampbridge import Policy
from ampbridge.conformance.harness import assert_same_state, batches


def test_a_healthy_batch_shows_each_layers_error(ampbridge_eager_rig, tmp_path):
    run, (batch,), found = ampbridge_eager_rig.network(Policy("bfloat16", fp8="rowwise")), batches(1), []
    before = run.amp.state_dict()
    run.kit.function(lambda *batch: found.append(run.amp.diagnose(run.loss_fn, *batch)) or {})(*batch)
    (diagnosis,) = found
    assert (diagnosis.cause, diagnosis.policy, [row.layer for row in diagnosis.fp8]) == (
        None,
        None,
        ["first", "head"],
    )
    assert all(0.01 < error < 0.1 for row in diagnosis.fp8 for error in row[1:])
    assert "No layer needs to stay out of FP8" in str(diagnosis)
    diagnosis.html(tmp_path / "page.html")
    assert "<h3>FP8" in (tmp_path / "page.html").read_text()
    assert_same_state(run.amp.state_dict(), before)


@pytest.mark.parametrize(("recipe", "layer"), [("tensorwise", "first"), ("rowwise", None)])
def test_a_layer_whose_small_rows_vanish_is_kept_out(ampbridge_eager_rig, recipe, layer):
    """One row is a million times the others, which a scale for each row can serve and one for the tensor cannot."""
    policy = Policy("bfloat16", fp8=recipe, half_layers="head")
    run, ((x, slope),), found = ampbridge_eager_rig.network(policy), batches(1), []
    x[0] *= np.float32(1e6)
    run.kit.function(lambda *batch: found.append(run.amp.diagnose(run.loss_fn, *batch)) or {})(x, slope)
    (row,) = found[0].fp8
    assert (row.output > 0.8) == (layer is not None)
    if layer is not None:
        assert (found[0].cause, found[0].layer) == ("rounding", layer)
        assert found[0].policy == Policy("bfloat16", fp8=recipe, half_layers=["head", "first"])
        assert "half_layers=['head', 'first']" in str(found[0])
