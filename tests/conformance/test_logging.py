"""What tells a user that steps are being skipped."""

import io
import warnings

import numpy as np
import pytest

from ampbridge import AmpError, AmpWarning, Logger, Policy
from ampbridge.conformance.harness import batches


def test_the_first_skip_for_a_bad_loss_warns_once_and_names_diagnose(ampbridge_rig):
    run, (x, slope) = ampbridge_rig.network(Policy("float16", loss_scale=8)), batches(1)[0]
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", AmpWarning)
        for inputs, factor in [(x, 1), (x, 1e5), (x * np.nan, 1), (x, 1), (x * np.nan, 1)]:
            skipped = run.run(inputs, slope * factor).skipped
            run.amp.check()
            counts.append((skipped, sum("amp.diagnose" in str(warning.message) for warning in caught)))
    assert counts == [(False, 0), (True, 0), (True, 1), (False, 1), (True, 1)]


def test_that_warning_is_not_lost_when_nobody_reads_the_report(ampbridge_eager_rig):
    run, (x, slope) = ampbridge_eager_rig.network(Policy("float16", loss_scale=8)), batches(1)[0]
    step = run.kit.function(lambda *batch: {"none": run.amp.step(run.loss_fn, *batch).fields["lr"]})
    with pytest.warns(AmpWarning, match="amp.diagnose"):  # noqa: PT031 - when it comes depends on the device
        for inputs in (x * np.nan, x, x):
            step(inputs, slope)
        run.amp.check()


def test_the_logger_shows_the_last_norm_and_all_skips(ampbridge_eager_rig):
    run = ampbridge_eager_rig.dictated(Policy("float16", loss_scale=8, accumulate=2))
    logger = Logger(every=5, file=(output := io.StringIO()))

    def step(*batch):
        logger.log(report := run.amp.step(run.loss_fn, *batch), samples=1)
        return {"lr": report.lr}

    for index in range(10):
        run.kit.function(step)(np.float32(3e38 if index in (0, 6) else 0), np.float32(index))
    ends = [line.partition("  scale 8  ")[2] for line in output.getvalue().splitlines()]
    assert ends == ["grad_norm 2.5  skipped 1", "grad_norm 8.5  skipped 2"]


def test_diagnose_is_refused_in_a_graph_and_works_beside_a_compiled_step(ampbridge_rig, ampbridge_mode):
    run, found = ampbridge_rig.network(Policy("float16", loss_scale=2**30)), []
    assert run.run(*batches(1)[0]).skipped
    diagnose = run.kit.function(lambda *batch: found.append(run.amp.diagnose(run.loss_fn, *batch)) or {})
    if ampbridge_mode[1] in ("v1", "static", "pir"):
        with pytest.raises(AmpError, match="Call it eagerly"):
            diagnose(*batches(1)[0])
    else:
        diagnose(*batches(1)[0])
        assert (found[0].cause, found[0].layer) == ("overflow", "head")
