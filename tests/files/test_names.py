"""Any name that the file system takes can be written, and any name is printed as text."""

import io
import os

import pytest

from ampbridge import AmpError, AmpWarning, Logger, Policy, load_policy, record, save_policy
from ampbridge.cli import main
from ampbridge.comparison.compare import compare_files
from ampbridge.comparison.report.verdict import verdict_lines
from ampbridge.conformance.harness import floats

POLICY = Policy("float16", loss_scale=4, arithmetic="exact")
ODD, SHOWN = "損\x1b[2J\n\u202e\x9b", r"損\x1b[2J\n\u202e\x9b"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("unit", ["a", "損", "🚀", "\udce9", "\x1b"], ids=ascii)
def test_the_longest_name_is_written_and_replaced(harness, unit):
    stem = unit * ((os.pathconf(".", "PC_NAME_MAX") - 5) // len(os.fsencode(unit)))
    names = checkpoint, policy, recording, page, data = [
        f"{stem}.{e}" for e in ("ckpt", "toml", "run", "html", "json")
    ]
    run = harness.dictated(POLICY)
    for _ in range(2):
        with record(run.amp, recording):
            run.step(1)
        run.amp.save(checkpoint)
        save_policy(POLICY, policy)
        assert main(["compare", recording, recording, "--html", page, "--json", data]) == 0
    assert sorted(os.listdir()) == sorted(names)
    resumed = harness.dictated(POLICY)
    resumed.amp.load(checkpoint)
    assert (resumed["w"], load_policy(policy)) == (pytest.approx(0.8), POLICY)


def test_errors_show_a_files_name_as_text(harness):
    amp, missing = harness.dictated(POLICY).amp, f"{ODD}/missing.toml"
    with open(f"{ODD}.toml", "w") as file:
        file.write("nonsense")
    for call, path in [
        (amp.save, missing),
        (amp.load, missing),
        (load_policy, missing),
        (load_policy, f"{ODD}.toml"),
        (lambda path: save_policy(POLICY, path), missing),
        (lambda path: save_policy(POLICY, path), ODD),
        (lambda path: record(amp, path).__enter__(), missing),
    ]:
        with pytest.raises(AmpError) as caught:
            call(path)
        assert SHOWN in str(caught.value)
        assert str(caught.value).isprintable()
    with pytest.warns(AmpWarning) as warned, record(amp, ODD):
        pass
    assert str(warned[0].message).startswith(SHOWN)


def test_a_report_and_the_table_of_gradients_show_a_layers_name_as_text(harness):
    run = harness.dictated(POLICY, weights={ODD: 1})

    def look(*batch):
        table = run.amp.inspect_gradients(run.loss_fn, *batch)
        heading, row, _ = str(table).split("\n")
        assert row.startswith(f"{SHOWN}  ")
        assert len(row.removesuffix("  overflowed")) == len(heading)
        assert table.rows()[0].layer == ODD

        report = run.amp.step(run.loss_fn, *batch)
        assert report.reason == f"the gradients of {SHOWN} overflowed"
        assert report.overflowed == (ODD,)
        return {"skipped": report.skipped}

    assert harness.kit.function(look)(floats(0), floats(1e38))["skipped"]


def test_the_logger_shows_a_name_as_text():
    Logger(every=1, file=(output := io.StringIO())).log({ODD: 0.5}, samples=1)
    assert output.getvalue().endswith(f"  {SHOWN} 0.5\n")


def test_a_verdict_shows_a_tensors_name_as_text(harness):
    for path, value in (("a", 1), ("b", 2)):
        run = harness.dictated(POLICY, weights={ODD: value})
        with record(run.amp, path):
            run.step(1)
    result = compare_files("a", "b")
    assert verdict_lines(result)[1].endswith(f"tensor {SHOWN}")
    assert result.difference.tensor == ODD
