"""`ampbridge verify` catches wrong backends, and refuses runs that prove nothing."""

import copy
import json
import math
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ampbridge import SettingError
from ampbridge.backend.discovery import plugins
from ampbridge.cli import main
from ampbridge.equivalence import text
from ampbridge.equivalence.runs import Run, train
from ampbridge.equivalence.verdicts import compare_runs
from ampbridge.equivalence.workloads import Case, make_workload
from ampbridge.files.text import read_text
from support import TUTORIAL, lay_out_plugins, python

MISTAKES = ("no_rounding", "no_masters", "no_unscale", "late_growth", "updates_on_overflow")


@pytest.fixture
def search_path(tmp_path):
    return [lay_out_plugins(tmp_path / "site", wrong="wrong_backends"), TUTORIAL, Path(__file__).parent]


@pytest.fixture
def verify(search_path, tmp_path, monkeypatch, capsys):
    """Run the command with every job in this process, since starting Python takes longer than the training."""

    def run_job(job, on_step):
        return [train(job.backend, job.mode, case, text=job.text) for case in job.cases]

    def run(*options):
        try:
            status = main(["verify", *options])
        except SystemExit as stop:
            status = stop.code
        return subprocess.CompletedProcess(options, status, *capsys.readouterr())

    for folder in search_path:
        monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ampbridge.equivalence.verify.run_job", run_job)
    monkeypatch.setattr("ampbridge.equivalence.verify._MOST_PROCESSES", 1)
    plugins.cache_clear()
    yield run
    plugins.cache_clear()


def test_each_wrong_backend_is_caught_with_step_and_both_values(verify, tmp_path):
    options = ["--mode", "right", *MISTAKES, "--json", "out.json", "--html", "page"]
    done = verify("--backend", "wrong", "--workload", "mlp", *options)
    assert done.returncode == 1
    for mistake in MISTAKES:
        found = re.search(
            rf"^wrong {mistake}, mlp .*: step \d+: .* is (\S+), but (\S+) in numpy", done.stdout, re.M
        )
        assert found[1] != found[2]
    assert re.search("late_growth.*the scale", done.stdout)
    assert re.search("updates_on_overflow.*skipped is False, but True", done.stdout)
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["passed"] is False
    assert [run["mode"] for run in result["runs"] if run["fault"] is None] == ["right"]
    page = (tmp_path / "page").read_text("utf-8")
    assert re.search(r">wrong right, mlp[^<]*: match<", page)
    assert re.search(r">First difference: step \d+, stage scale", page)


def test_a_child_process_that_raises_or_crashes_fails_only_its_own_run(search_path, tmp_path):
    options = "--backend wrong --workload mlp --mode right,raises,crashes --json out.json"
    done = python("-m", "ampbridge", "verify", *options.split(), path=search_path, cwd=tmp_path)
    assert done.returncode == 1
    assert re.search("wrong raises.*ArithmeticError: no luck", done.stdout)
    assert re.search("wrong crashes.*status 9", done.stdout)
    runs = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert [run["mode"] for run in runs if run["fault"] is None] == ["right"]


def test_the_native_bound_catches_the_gross_mistakes(verify):
    modes = "right,no_unscale,late_growth,updates_on_overflow"
    done = verify("--backend", "wrong", "--workload", "mlp", "--arithmetic", "native", "--mode", modes)
    assert done.returncode == 1
    assert re.findall(r"^wrong (\w+),", done.stdout, re.M) == modes.split(",")[1:]
    assert re.search(r"wrong right .* gap \S+, \d+% of bound", done.stdout)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--backend wrong --mode right", "nothing to compare"),
        ("--backend wrong --workload bert", "nothing to compare"),
        ("--backend wrnog", "Did you mean 'wrong'"),
        ("--backend wrong --mode xla", "--mode"),
        ("--dtype float8", "dtype"),
        ("--level O3", "--level"),
        ("--workload gpt", "--workload"),
        ("--steps 0", "--steps"),
        ("--steps many", "--steps"),
        ("--text missing.txt", "missing.txt"),
        ("--workload linear --text x", "bert"),
        ("--json missing/out.json", "Cannot write"),
    ],
)
def test_a_wrong_call_exits_with_2(verify, options, cause):
    done = verify(*options.split())
    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def plausible_runs():
    case = Case("conv", "float16", "O2", "exact", 3)
    state = {name: array + 1 for name, array in make_workload(case).state.items()}
    run = Run("some", "mode", case, [3.0, 2.0, 1.0], [True, False, False], [4.0, 4.0, 4.0], state)
    return [run, copy.deepcopy(run)]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("losses", [], "0 of 3 steps"),
        ("losses", [3.0, 2.0], "2 of 3 steps"),
        ("losses", [math.nan] * 3, "no loss is finite"),
        ("skipped", [True] * 3, "every step was skipped"),
        ("state", {}, "other names"),
        ("state", make_workload(plausible_runs()[0].case).state, "no weight changed"),
    ],
)
def test_runs_that_prove_nothing_never_match(field, value, cause):
    runs = plausible_runs()
    assert [verdict.fault for verdict in compare_runs(runs)] == [None, None]
    for run in runs:
        setattr(run, field, value)
    assert all(cause in verdict.fault for verdict in compare_runs(runs))


def test_a_single_run_never_matches():
    assert "single run" in compare_runs(plausible_runs()[:1])[0].fault


def test_the_last_bit_of_a_running_statistic_counts_and_the_odd_run_is_blamed():
    runs = plausible_runs()
    runs[1].state["norm2.variance"][3] = np.nextafter(np.float32(2), np.float32(3))
    assert "norm2.variance[3] is 2.00000024, but 2" in compare_runs(runs)[1].fault
    odd = plausible_runs()[0]
    odd.losses[1] = 2.5
    assert [verdict.fault is None for verdict in compare_runs([odd, *plausible_runs()])] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_users_text_in_the_encodings_people_save(tmp_path, encoding):
    (tmp_path / "text").write_bytes("Un café noir.\r\nUn thé!\r\nDeux thés?".encode(encoding))
    assert text.tokenize(read_text(tmp_path / "text", limit=100)) == [[5, 6, 7], [5, 8], [9, 10]]
    tokens, _, present, labels, masked, _ = make_workload(
        Case("bert", "float16", "O1", "exact", 1), read_text(tmp_path / "text", limit=100)
    ).batches[0]
    assert labels.max() == 10
    assert np.array_equal(tokens != labels, masked > 0)
    assert np.all(present >= masked)


def test_a_combining_accent_does_not_split_its_word():
    assert text.tokenize("Nai\u0308ve. Na\u00efve! Two words.") == [[5], [5], [6, 7]]


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "0 sentence"), (b"Just one.", "1 sentence"), (b"\0\1", "plain text")]
)
def test_an_unusable_text_is_refused(tmp_path, content, cause):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SettingError, match=cause):
        text.tokenize(read_text(tmp_path / "text", limit=100))
