"""`ampbridge verify` on the real frameworks: every mode, type and level, in fewer combinations than --full."""

import collections
import itertools
import json

import pytest

from ampbridge.backend.discovery import plugins
from ampbridge.equivalence.runs import train
from ampbridge.equivalence.verdicts import compare_runs
from ampbridge.equivalence.workloads import Case
from support import ROOT, THOROUGH, output_of, python

MODES = [
    (backend, mode)
    for backend, modes in {
        "torch": "eager compile",
        "tensorflow": "eager graph xla v1",
        "paddle": "dygraph static pir to_static",
    }.items()
    for mode in modes.split()
]
EAGER = [MODES[0], MODES[2], MODES[6]]


def test_the_default_run_is_identical_in_all_ten_modes_without_a_cpp_compiler(tmp_path):
    options = ["--json", tmp_path / "out.json", *([] if THOROUGH else ["--steps", "30"])]
    done = python("-m", "ampbridge", "verify", *options, env={"CXX": "no-such-compiler"})
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "torch compile (aot_eager)" in done.stdout
    result, by_workload = json.loads((tmp_path / "out.json").read_text()), collections.defaultdict(list)
    assert result["passed"] is True
    for run in result["runs"]:
        assert (run["dtype"], run["level"], run["arithmetic"]) == ("float16", "O2", "exact")
        by_workload[run["workload"]].append(run)
    for runs in by_workload.values():
        assert sorted((run["backend"], run["mode"]) for run in runs) == sorted(MODES)
        assert len({repr([run[key] for key in ("losses", "skipped", "scales")]) for run in runs}) == 1
    assert by_workload["linear"][0]["losses"][:4] == pytest.approx([25.90, 25.39, 24.88, 24.37], abs=0.005)

    losses, skipped, scales = (by_workload["bert"][0][key] for key in ("losses", "skipped", "scales"))
    assert len(losses) == (100 if THOROUGH else 30)
    assert any(skipped[10:])
    assert {after / before for before, after in itertools.pairwise(scales)} == {0.5, 1, 2}


def test_the_readme_shows_the_loss_that_bert_learns_down_to():
    losses = train("torch", "eager", Case("bert", "float16", "O2", "exact", 100)).losses
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    assert f"{losses[-1]:.9g}" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    ("case", "modes"),
    [
        (Case("conv", "bfloat16", "O1", "exact", 12), MODES),
        (Case("mlp", "float16", "O1", "native", 16), MODES),
        (Case("mlp", "bfloat16", "O2", "exact", 16), MODES),
        (Case("mlp", "float32", "O1", "exact", 16), EAGER),
        (Case("conv", "float16", "O2", "exact", 20), EAGER),
        (Case("conv", "float32", "O2", "native", 40), [MODES[0], MODES[6], MODES[9]]),
        (Case("bert", "bfloat16", "O1", "exact", 8), EAGER),
        (Case("bert", "bfloat16", "O2", "native", 8), EAGER),
    ],
    ids=lambda value: str(value) if isinstance(value, Case) else len(value),
)
def test_other_types_levels_and_arithmetics(case, modes):
    faults = [verdict.fault for verdict in compare_runs([train(*mode, case) for mode in modes])]
    assert not any(faults), faults


def test_inductor():
    run = train("torch", "compile", Case("mlp", "float16", "O2", "exact", 16), thorough=True)
    assert run.note == "inductor"
    assert not any(verdict.fault for verdict in compare_runs([run, train("torch", "eager", run.case)]))


def test_a_users_text(tmp_path):
    (tmp_path / "text").write_text("One fish. Two fish. Red fish. Blue fish.")
    options = [
        "--workload",
        "bert",
        "--mode",
        "eager,dygraph",
        "--backend",
        "torch",
        "paddle",
        "--steps",
        "2",
    ]
    output_of("-m", "ampbridge", "verify", *options, "--text", "text", "--json", "out.json", cwd=tmp_path)
    theirs = json.loads((tmp_path / "out.json").read_text())["runs"][0]["losses"]
    assert theirs != train("torch", "eager", Case("bert", "float16", "O2", "exact", 2)).losses


def test_backends_lists_every_plugin_without_noise():
    done = python("-m", "ampbridge", "backends")
    assert (done.returncode, done.stderr) == (0, "")
    rows = {line.split()[0]: line.replace(",", "").split()[1:] for line in done.stdout.splitlines()[2:]}
    for name, row in rows.items():
        assert row[0] == plugins().loaded(name).version()
        assert row[1:-2] == [mode for backend, mode in MODES if backend == name]
        assert set(row[-2:]) <= {"native", "emulated"}
    assert len(rows) == 3
