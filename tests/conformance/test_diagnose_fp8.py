"""`amp.diagnose` under FP8. The reference for a layer's error is that layer in the run itself."""

import functools
import re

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


@pytest.mark.filterwarnings("ignore:.*no linear layer")
def test_a_decoder_that_is_tied_to_an_embedding_is_judged_by_the_loss(ampbridge_eager_mode):
    """One row of the table is a million times the others, whose logits alone make the loss."""
    b, (table, data) = BUILDERS[ampbridge_eager_mode[0]](), np.random.default_rng(0).normal(size=(2, 16, 16))
    b.seed(0)
    table[0] *= 1e6
    model = b.built(b.decoder(table.astype("f")), x := b.tensor(data))
    amp = MixedPrecision(model, optim.SGD(0), Policy("bfloat16", fp8="tensorwise"))
    (row,), found = amp.fp8_layers(), amp.diagnose(loss_fn := lambda: b.mean(model(x)[:, 1:] ** 2))
    amp.export()
    assert "tied decoder" in row.reason
    assert (found.cause, found.policy.half_layers) == ("rounding", (row.layer,))
    loss = float(MixedPrecision(model, optim.SGD(0), found.policy).step(loss_fn).loss)
    assert loss == pytest.approx(np.mean((data @ table[1:].T) ** 2), rel=0.01)


@pytest.mark.parametrize(("depth", "words"), [(1, "No layer needs to stay out"), (40, "the errors add up")])
def test_errors_that_add_up_through_the_layers_are_told(ampbridge_eager_mode, depth, words):
    b, rng = BUILDERS[ampbridge_eager_mode[0]](), np.random.default_rng(0)
    b.seed(0)
    kernels, data = (
        np.linalg.qr(rng.normal(size=(depth, 16, 16)))[0].astype("f"),
        rng.normal(size=(2, 32, 16)),
    )
    layers = {f"l{place}": b.dense(kernel, np.zeros(16, "f")) for place, kernel in enumerate(kernels)}
    chain = b.layer(
        lambda own, x: functools.reduce(lambda x, name: getattr(own, name)(x), layers, x), **layers
    )
    model, slope = b.built(chain, x := b.tensor(data[0])), b.tensor(data[1])

    def moved_by(policy):
        amp = MixedPrecision(model, optim.SGD(1), policy)
        before = amp.state_dict()
        start, text = amp.master_weights(), str(amp.diagnose(loss_fn := lambda: b.mean(model(x) * slope)))
        amp.step(loss_fn)
        change = np.hstack([(end - start[name]).ravel() for name, end in amp.master_weights().items()])
        change = change.reshape(depth, -1)
        amp.load_state_dict(before)
        amp.export()
        return change, " ".join(text.split())

    (true, _), (found, text) = moved_by(Policy("float32")), moved_by(Policy("bfloat16", fp8="tensorwise"))
    told = float(re.search(r"typical layer's gradient ([\d.]+)%", text)[1]) / 100
    errors = np.linalg.norm(found - true, axis=1) / np.linalg.norm(true, axis=1)
    assert told == pytest.approx(np.median(errors), rel=0.25)
    assert words in text
    assert ("Compare a short run" in text) == (depth > 1)


def test_an_output_layer_that_spoils_every_gradient_is_kept_out(ampbridge_eager_mode):
    """Its output is as near as any layer's, but the residuals of a fitted regression are smaller than that."""
    b, rng = BUILDERS[ampbridge_eager_mode[0]](), np.random.default_rng(0)
    b.seed(0)
    data, kernel = rng.choice([-1.0, 1.0], (64, 16)), rng.normal(size=(16, 16)).astype("f")
    layers = {
        "body": b.dense(np.eye(16, dtype="f"), np.zeros(16, "f")),
        "head": b.dense(kernel, np.zeros(16, "f")),
    }
    model = b.built(b.layer(lambda own, x: own.head(own.body(x)), **layers), x := b.tensor(data))
    target = b.tensor(data @ kernel + rng.normal(0, 0.15, (64, 16)))

    def diagnosis(policy):
        amp = MixedPrecision(model, optim.SGD(0), policy)
        found = amp.diagnose(lambda: 1 + b.mean((model(x) - target) ** 2))
        amp.export()
        return found, " ".join(str(found).split())

    found, text = diagnosis(Policy("bfloat16", fp8="tensorwise"))
    assert not any(row.is_far for row in found.fp8)
    assert (found.cause, found.policy.half_layers) == ("rounding", ("head",))
    assert "it moves a typical layer's gradient by" in text
    again, after = diagnosis(found.policy)
    assert again.cause is None
    assert re.search(r"Under this policy .*?%\.", after)[0] in text
