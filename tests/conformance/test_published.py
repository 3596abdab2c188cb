"""Behaviour that other frameworks publish for BERT, on the suite's BERT."""

import importlib
import io
import math
import re
from operator import attrgetter

import numpy as np
import pytest

from ampbridge import Logger, MixedPrecision, Policy, optim, presets
from ampbridge.equivalence.workloads import Case, make_workload

WORKLOAD = make_workload(Case("bert", "float16", "O2", "native", 60))
SEEDS = {"torch": "manual_seed", "tensorflow": "keras.utils.set_random_seed", "paddle": "seed"}


def bert(harness, backend):
    """The model with the framework's own starting weights, and its loss function."""
    framework = importlib.import_module(backend)
    if backend == "jax":  # Its model has no starting weights but the workload's.
        model = importlib.import_module("ampbridge_jax.testing.workloads").build(WORKLOAD)
        return model, model
    attrgetter(SEEDS[backend])(framework)(0)
    model = importlib.import_module(f"ampbridge_{backend}.testing.workloads").MODELS["bert"](WORKLOAD)
    if backend == "tensorflow":
        model(*map(framework.constant, WORKLOAD.batches[0]))
    elif backend == "torch":
        model.to(importlib.import_module("ampbridge_torch.devices").default_device())
    return model, lambda *batch: model(*batch)


def stepper(harness, amp, loss_fn, **keywords):
    harness.kit.initialise()
    step = harness.kit.step(amp, loss_fn)

    def build(*batch):
        report = step(*batch, **keywords)
        return Logger.fetches(report) | {"applied": report.applied, "skipped": report.skipped}

    return harness.kit.function(build)


def test_mindspore_bert_with_momentum_from_2_to_the_32(ampbridge_eager_rig, ampbridge_eager_mode):
    model, loss_fn = bert(ampbridge_eager_rig, ampbridge_eager_mode[0])
    policy = Policy("float16", level="O2", loss_scale=presets.mindspore_manager(2**32, 2, 3))
    step = stepper(ampbridge_eager_rig, MixedPrecision(model, optim.SGD(0.001, 0.9), policy), loss_fn)
    scale, clean, moves = 2.0**32, 0, []
    for batch in WORKLOAD.batches[:36]:
        report = step(*batch)
        clean = 0 if report["skipped"] else clean + 1
        moves.append(0.5 if report["skipped"] else 2 if clean % 3 == 0 else 1)
        scale *= moves[-1]
        assert (report["scale"], math.isfinite(report["loss"])) == (scale, True)
    assert moves[:10] == [0.5] * 10
    assert 0.5 in moves[moves.index(2) :]


@pytest.mark.parametrize(("accumulate", "flags"), [(1, 8), (4, 2)])
def test_onnx_runtimes_eight_micro_batches(ampbridge_eager_rig, ampbridge_eager_mode, accumulate, flags):
    harness, start, losses = ampbridge_eager_rig, None, []
    for inside, outside in ((256, None), (2**24, 256)):
        model, loss_fn = bert(harness, ampbridge_eager_mode[0])
        policy = Policy("float16", loss_scale=presets.onnxruntime(inside), accumulate=accumulate)
        amp = MixedPrecision(model, optim.AdamW(1e-3), policy)
        start = start or amp.state_dict()
        amp.load_state_dict(start | {"scale/scale": np.float32(inside)})
        step = stepper(harness, amp, loss_fn, scale=outside)
        reports = [step(*batch) for batch in WORKLOAD.batches[:8]]
        assert [bool(r["applied"]) for r in reports if r["applied"] or r["skipped"]] == [True] * flags

        def evaluate(*batch, amp=amp, loss_fn=loss_fn):
            with amp.autocast():
                return {"loss": loss_fn(*batch)}

        losses.append(
            [float(r["loss"]) for r in (*reports, harness.kit.function(evaluate)(*WORKLOAD.batches[7]))]
        )
    assert losses[0] == losses[1]
    assert losses[0][8] < losses[0][7]


def test_nvidias_recipe_in_a_static_graph(graph_harness):
    harness, backend = graph_harness
    model, loss_fn = bert(harness, backend)
    scaler = presets.tf_contrib(2**32, incr_every_n_steps=1000, decr_every_n_nan_or_inf=2, decr_ratio=0.5)
    policy = Policy("float16", loss_scale=scaler, clip_norm=1, clip_rule="bert")
    schedule = optim.WarmupPolynomial(4, 100, decay_from_start=True)
    amp = MixedPrecision(model, optim.AdamW(1e-3, variant="bert"), policy, scheduler=schedule)
    step = stepper(harness, amp, lambda *batch: (loss := loss_fn(*batch), {"total": loss}))
    reports = [step(*WORKLOAD.batches[0]) for _ in range(56)]

    skips = [bool(report["applied"]) for report in reports].index(True)
    assert skips > 20
    assert [r["scale"] for r in reports[:skips]] == [2.0 ** (32 - (i + 1) // 2) for i in range(skips)]
    rates = [float(report["lr"]) for report in reports if report["applied"]]
    assert rates[:6] == pytest.approx([0, 2.5e-4, 5e-4, 7.5e-4, 9.6e-4, 9.5e-4])
    assert reports[-1]["loss"] < 0.9 * reports[0]["loss"]
    logger = Logger(every=56, file=(output := io.StringIO()))
    for report in reports:
        logger.log({name: report[name] for name in ("total", "lr", "scale")}, samples=8)
    assert re.fullmatch(r"step 56  samples/s \S+  total \S+  lr \S+  scale \S+\n", output.getvalue())
