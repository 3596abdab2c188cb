"""Recordings, and how two of them are compared."""

import gc
import json
import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import ampbridge
from ampbridge import AmpError, AmpWarning, DynamicScale, Policy, optim
from ampbridge.cli import main
from ampbridge.comparison.recordings.fingerprints import distances, fingerprint
from ampbridge.conformance.harness import batches
from support import DATA, python

SAMPLE = DATA / "formats" / "recording-1.jsonl"
EXACT = Policy("float16", arithmetic="exact", loss_scale=DynamicScale(1024))
NATIVE = Policy("float16", loss_scale=DynamicScale(1024))


@pytest.fixture
def compare(tmp_path):
    def run(a, b, *options):
        status = main(["compare", str(a), str(b), "--json", str(tmp_path / "result.json"), *options])
        result = json.loads((tmp_path / "result.json").read_text())
        assert status == (0 if result["match"] else 1)
        return result

    return run


@pytest.fixture
def dictated(harness, tmp_path):
    """Record these gradients. None is a step that overflows in `trap`."""
    paths = (tmp_path / f"run{index}" for index in range(100))

    def run(gradients, policy=EXACT, weights=None, optimizer=None, **kept):
        session, path = harness.dictated(policy, optimizer, weights), next(paths)
        with ampbridge.record(session.amp, path, **kept):
            for gradient in gradients:
                session.step(1 if gradient is None else gradient, overflow=gradient is None)
        return path

    return run


def place(result):
    return tuple(result["first_difference"][key] for key in ("step", "stage", "tensor", "looks_like"))


def record_sample(harness, path):
    run = harness.network(EXACT, optim.AdamW(1e-2))
    with ampbridge.record(run.amp, path, tensors=3):
        for batch in batches(3, overflows=[1]):
            run.run(*batch)
    return path


def test_version_1_opens_and_its_fingerprints_are_those_of_today(harness, compare, tmp_path):
    assert compare(SAMPLE, record_sample(harness, tmp_path / "new"))["summary"] == [
        "Match: 3 steps agree bit for bit."
    ]
    steps = [entry for entry in map(json.loads, SAMPLE.read_text().splitlines()) if "step" in entry]
    assert [(s["skipped"], s["scale"]) for s in steps] == [(False, 1024), (True, 512), (False, 512)]


def test_the_sketch_is_that_of_version_1(harness, compare, tmp_path):
    run = harness.network(EXACT, optim.AdamW(1e-2 * (1 + 2**-22)))
    with ampbridge.record(run.amp, tmp_path / "new"):
        run.run(*batches(1)[0])
    result = compare(SAMPLE, tmp_path / "new")
    assert result["first_difference"]["stage"] == "update"
    assert result["first_difference"]["looks_like"] == "rounding"


def test_comparing_imports_no_framework():
    code = "import sys; from ampbridge.cli import main; status = main(sys.argv[1:]); "
    code += "sys.exit(status or bool({'torch', 'tensorflow', 'paddle'} & set(sys.modules)))"
    assert python("-c", code, "compare", SAMPLE, SAMPLE).returncode == 0


def test_recording_changes_nothing(harness, tmp_path):
    plain, watched = (harness.network(NATIVE, optim.Adam(1e-2)) for _ in range(2))
    with ampbridge.record(watched.amp, tmp_path / "run", tensors=True):
        for batch in batches(4, overflows=[2]):
            assert repr(plain.run(*batch)) == repr(watched.run(*batch))
    assert plain["first.weight"] == watched["first.weight"]


def test_a_fingerprint_follows_values_and_places_but_not_storage():
    x = np.random.default_rng(0).normal(size=(600, 500)).astype(np.float32)
    assert fingerprint(x) == fingerprint(np.asfortranarray(x))
    assert fingerprint(np.array([0.0, np.nan]))["digest"] == fingerprint(np.array([-0.0, -np.nan]))["digest"]
    assert fingerprint(np.array([16256], np.uint16).view(ml_dtypes.bfloat16)) == fingerprint(np.ones(1))
    for other in (x[::-1], np.roll(x, 1024), x + np.float32(1e-3), x * (np.arange(500) != 7)):
        estimate = distances(fingerprint(x), fingerprint(other))
        assert estimate == pytest.approx(np.linalg.norm(x - other), rel=0.6)


@pytest.mark.parametrize("policy", [EXACT, NATIVE])
def test_values_that_changed_places_differ(dictated, compare, policy):
    a, b = (dictated([gradient], policy, {"w": [1, 1]}) for gradient in ([1, -1], [-1, 1]))
    result = compare(a, b)
    assert place(result) == (1, "gradient", "w", "defect")
    assert "other places" in result["first_difference"]["why"]


def test_a_transposed_weight_is_told_from_a_last_bit(dictated, compare):
    w = np.array([[1, 2], [3, 4]], np.float32)
    nudged = np.where(w == 2, np.nextafter(w, np.float32(9)), w)
    a, turned, near = (dictated([np.ones((2, 2))], weights={"w": x}) for x in (w, w.T, nudged))
    assert place(compare(a, turned)) == (0, "start", "w", "defect")
    assert place(compare(a, near)) == (0, "start", "w", "rounding")
    assert compare(a, near)["summary"][1] == "Element [0, 1] of the weight is 2 in A and 2.00000024 in B."


def test_whole_tensors_give_the_element(dictated, compare):
    other = np.where(np.arange(100) == 41, 3, 1)
    a, b = (dictated([g], weights={"w": np.zeros(100)}, tensors=[1]) for g in (np.ones(100), other))
    assert compare(a, b)["summary"][1] == "Element [41] of the gradient is 1 in A and 3 in B."


@pytest.mark.parametrize("policy", [EXACT, NATIVE])
def test_a_skip_in_one_run_is_the_first_difference(dictated, compare, policy):
    result = compare(dictated([1] * 9, policy), dictated([1] * 6 + [None, 1, 1], policy))
    assert place(result) == (7, "gradient", "trap", "defect")
    assert result["summary"][1] == "Skipped is False in A and True in B."
    assert result["tensors"][0]["name"] == "trap"


@pytest.mark.parametrize("policy", [EXACT, NATIVE])
def test_another_rate_is_found_in_the_update(dictated, compare, policy):
    result = compare(dictated([1], policy), dictated([1], policy, optimizer=optim.SGD(0.101)))
    assert place(result) == (1, "update", "w", "defect")
    assert "the learning rate is" in result["first_difference"]["why"]


def test_a_gap_that_creeps_past_its_bound_is_told_from_a_leap(dictated, compare):
    policy, weights = Policy("float32"), {"w": np.zeros(100)}
    gradients = np.full((80, 100), 1e-3)
    gradients[1::2] *= -0.9
    drifting = gradients + np.maximum(0, np.arange(80) - 20)[:, None] * 1e-5
    leaping = gradients * np.where(np.arange(80) == 30, 3, 1)[:, None]
    a, b, c = (dictated(list(g), policy, weights) for g in (gradients, drifting, leaping))
    crept = compare(a, b)
    assert place(crept)[1:3] == ("forward", None)  # In the end its bias takes the loss curve away.
    assert crept["horizon"]["why"] == "the weights had drifted too far apart"
    assert place(compare(a, c)) == (31, "gradient", "w", "defect")


def test_gradient_accumulation(dictated, compare):
    two, three = (Policy("float32", arithmetic="exact", accumulate=count) for count in (2, 3))
    assert compare(dictated([1, 2, 3, 4], two), dictated([1, 2, 3, 4], two))["match"]
    assert place(compare(dictated([1, 2, 3], two), dictated([1, 2, 3], three)))[:2] == (2, "update")
    assert "no update" in compare(dictated([1], two), dictated([1], two))["summary"][0]


@pytest.mark.parametrize(
    ("gradient", "cause"), [(np.nan, "no loss is finite"), (None, "every step was skipped")]
)
def test_runs_that_prove_nothing_do_not_match(dictated, compare, gradient, cause):
    assert compare(dictated([gradient] * 3), dictated([gradient] * 3))["summary"] == [f"No match: {cause}."]


def test_a_shorter_run_does_not_match(dictated, compare):
    assert place(compare(dictated([1] * 5), dictated([1] * 3)))[:2] == (4, "length")


def test_an_empty_recording_warns_and_is_refused(dictated, capsys):
    with pytest.warns(AmpWarning, match="holds no step"):
        path = dictated([])
    assert main(["compare", str(path), str(path)]) == 2
    assert "holds no step" in capsys.readouterr().err


def test_tensors_without_a_partner_are_listed_and_can_be_paired(dictated, compare):
    starts = {"left": np.ones((2, 2)), "right": np.zeros((2, 2)), "twin": np.ones((2, 2))}
    a, b, twin = (dictated([np.ones((2, 2))], weights={name: start}) for name, start in starts.items())
    found = compare(a, b)["first_difference"]
    assert (found["stage"], found["a"], found["b"]) == ("start", "left [2, 2]", "right [2, 2]")
    for pair in ("left=right", "left = right"):
        assert compare(a, b, "--pair", pair)["first_difference"]["tensor_in_b"] == "right"
    assert compare(a, twin)["match"]
    without = compare(a, twin, "--pair", "left=", "--pair", "=twin")
    assert without["match"]
    assert "B: left out, and not compared: twin." in without["notes"]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"optimizer": optim.SGD(0.5, 0.9)}, "the learning rate is 0.25 in A and 0.5 in B"),
        ({"optimizer": optim.SGD(0.25, 0.5)}, "the optimizer has momentum 0.9 in A and 0.5 in B"),
        ({"optimizer": optim.Adam(0.25)}, "the optimizer is SGD in A and Adam in B"),
        ({"policy": replace(EXACT, clip_norm=0.5)}, "the policy has clip_norm None in A and 0.5 in B"),
        (
            {"policy": replace(EXACT, loss_scale=DynamicScale(512))},
            "the policy has init_scale 1024.0 in A and 512.0 in B",
        ),
    ],
)
def test_the_verdict_leads_with_the_setting_that_differs(dictated, compare, capsys, other, cause):
    own = {"optimizer": optim.SGD(0.25, 0.9)}
    found = compare(dictated([1, 1], **own), dictated([1, 1], **own | other))["first_difference"]
    assert found["cause"] == cause
    assert f"\n\nLikely cause: {cause}.\nFirst difference: " in capsys.readouterr().out


def test_check_port_needs_no_more_of_a_backend_than_its_tensors(harness, mix_in):
    from tinynet import Tensor

    @mix_in
    class WithTensors:
        tensor_of = staticmethod(Tensor)

    first, second = (harness.network(EXACT, optim.SGD(0.1)) for _ in range(2))
    sides = [(run.amp.models[0], run.loss_fn) for run in (first, second)]
    first.amp.export()
    second.amp.export()
    assert ampbridge.check_port(*sides, batches(2)).match
    doubled = sides[1][0], lambda x, slope: sides[1][1](x, slope + slope)
    assert ampbridge.check_port(sides[0], doubled, batches(2)).first_difference.stage == "forward"


def test_an_element_of_float64_noise_is_allowed_but_never_in_the_weights(dictated, compare):
    def result(start, speck):
        policy, weights = Policy("float32", arithmetic="exact"), {"w": np.array([1, start])}
        return compare(*(dictated([np.array([1, x])], policy, weights) for x in (0, speck)))

    assert result(1, 1e-20)["summary"][0].endswith(
        "bit for bit, but for noise in gradients that are 0 in theory."
    )
    assert result(0, 1e-20)["first_difference"]["stage"] == "update"
    assert not result(1, 1e-10)["match"]


def test_a_recording_against_a_log(dictated, compare, tmp_path):
    (tmp_path / "log.csv").write_text("step,loss\n0,1\n1,0.9\n2,0.8\n")
    assert compare(dictated([1] * 3), tmp_path / "log.csv")["match"]
    assert place(compare(dictated([1, 1, 2]), tmp_path / "log.csv"))[:2] == (3, "forward")


def test_a_killed_run_is_readable_up_to_its_last_whole_step(harness, compare, tmp_path):
    run, killed = harness.dictated(EXACT), tmp_path / "killed"
    with ampbridge.record(run.amp, tmp_path / "run"):
        for _ in range(3):
            run.step(1)
        on_disk = (tmp_path / "run").read_bytes()
    for cut, steps in ((len(on_disk), 3), (-1, 2), (-200, 2)):
        killed.write_bytes(on_disk[:cut])
        result = compare(killed, killed)
        assert result["runs"][0]["steps"] == steps
        assert any("cut off" in note for note in result["notes"])


def test_memory_stays_flat(harness, tmp_path):
    run, sizes = harness.dictated(NATIVE), []
    with ampbridge.record(run.amp, tmp_path / "run", tensors=True):
        tracemalloc.start()
        for _ in range(2):
            for _ in range(100):
                run.step(0.001)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 30_000  # The 100 steps wrote four times that.


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":2', "upgrade"),
        ('"version":1', '"version":"1"', "damaged at line 1"),
        ('{"format"', '# run 3\n{"format"', "recording that was reformatted"),
        ('"step":2', '"step":5', "step 2 is missing"),
        ('"weights":"', '"weights":"AAAA', "damaged at line 1"),
        ('"gradients":"', '"gradients":"?', "damaged"),
        ('"step":2', '"step":' + "[" * 100_000, "damaged at line 3"),
        ('"view":[', '"view":[-', "damaged"),
    ],
    ids=range(8),
)
def test_a_damaged_recording_is_refused(tmp_path, capsys, old, new, cause):
    (tmp_path / "bad").write_text(SAMPLE.read_text().replace(old, new, 1))
    assert main(["compare", str(SAMPLE), str(tmp_path / "bad")]) == 2
    assert cause in capsys.readouterr().err


def test_blank_lines_in_a_recording_are_passed_over(compare, tmp_path):
    (tmp_path / "spaced").write_text(SAMPLE.read_text().replace("\n", "\n \n"))
    assert compare(SAMPLE, tmp_path / "spaced")["summary"] == ["Match: 3 steps agree bit for bit."]


def test_a_wrong_call_changes_nothing(harness, tmp_path):
    run, path = harness.dictated(EXACT), tmp_path / "run"
    for arguments, settings, cause in [
        ((run.model, path), {}, "MixedPrecision"),
        ((run.amp, path), {"tensors": [0]}, "from 1"),
        ((run.amp, tmp_path / "missing" / "run"), {}, "Cannot write"),
    ]:
        with pytest.raises(AmpError, match=cause), ampbridge.record(*arguments, **settings):
            pass
    assert not path.exists()
    with ampbridge.record(run.amp, path) as recorder:
        run.step(1)
        with pytest.raises(AmpError, match="already"), ampbridge.record(run.amp, path):
            pass
    assert len(path.read_text().splitlines()) == 3
    with pytest.raises(AmpError, match="has ended"):
        recorder.add({})
