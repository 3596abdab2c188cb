"""`amp.diagnose` under FP8. The reference for a layer's error is that layer in the run itself."""

import numpy as np
import pytest

from ampbridge import AmpWarning, MixedPrecision, Policy, optim
from ampbridge.conformance.harness import assert_same_state, batches
from builders import BUILDERS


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


def test_attentions_projections_are_judged_and_have_names_that_a_policy_takes(ampbridge_eager_mode):
    """One sequence is a million times the others, whose outputs alone make the loss."""
    b, data = BUILDERS[ampbridge_eager_mode[0]](), np.random.default_rng(0).normal(size=(3, 4, 16))
    b.seed(0)
    data[0] *= 1e6
    model = b.built(b.attention(16, 0.0), x := b.tensor(data))
    amp = MixedPrecision(model, optim.SGD(0), Policy("bfloat16", fp8="tensorwise"))
    names, found = [row.layer for row in amp.fp8_layers()], amp.diagnose(lambda: b.mean(model(x)[1:] ** 2))
    amp.export()
    assert found.cause == "rounding"
    assert sorted(found.policy.half_layers) == sorted(names) == sorted(row.layer for row in found.fp8)
    with pytest.warns(AmpWarning, match="no linear layer"):
        MixedPrecision(model, optim.SGD(0), found.policy).export()
