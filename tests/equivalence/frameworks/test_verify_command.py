"""`ampbridge verify` on the real frameworks: every mode, type and level, in fewer combinations than --full.

Tracing takes nearly all of the time, above all that of `bert`. So the short run trains `mlp` in all ten modes,
and the larger models in the modes that trace quickly.
"""

import collections
import itertools
import json

import pytest

from ampbridge.backend.discovery import plugins
from ampbridge.equivalence.plan import Selection, make_plan
from ampbridge.equivalence.runs import train
from ampbridge.equivalence.verdicts import compare_runs
from ampbridge.equivalence.workloads import Case, make_workload
from support import ROOT, output_of, python

MODES = [
    (backend, mode)
    for backend, modes in {
        "torch": "eager compile",
        "jax": "eager jit",
        "tensorflow": "eager graph xla v1",
        "paddle": "dygraph static pir to_static",
    }.items()
    for mode in modes.split()
]
EAGER = [("torch", "eager"), ("tensorflow", "eager"), ("paddle", "dygraph")]
QUICK = [("torch", "eager"), ("tensorflow", "graph"), ("paddle", "dygraph")]


def verified_without_a_cpp_compiler(folder, modes, *options):
    """Run the command, check that `modes` are identical, and return one run of each workload."""
    done = python(
        "-m", "ampbridge", "verify", "--json", folder / "out.json", *options, env={"CXX": "no-such-compiler"}
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert "torch compile (aot_eager)" in done.stdout
    result, by_workload = json.loads((folder / "out.json").read_text()), collections.defaultdict(list)
    assert result["passed"] is True
    for run in result["runs"]:
        assert (run["dtype"], run["level"], run["arithmetic"]) == ("float16", "O2", "exact")
        by_workload[run["workload"]].append(run)
    for runs in by_workload.values():
        assert sorted((run["backend"], run["mode"]) for run in runs) == sorted(modes)
        assert len({repr([run[key] for key in ("losses", "skipped", "scales")]) for run in runs}) == 1
    assert by_workload["linear"][0]["losses"][:4] == pytest.approx([25.90, 25.39, 24.88, 24.37], abs=0.005)
    return {workload: runs[0] for workload, runs in by_workload.items()}


def assert_the_scale_backs_off_and_grows(skipped, scales):
    assert any(skipped[10:])
    assert {after / before for before, after in itertools.pairwise(scales)} == {0.5, 1, 2}


def assert_agree(runs):
    faults = [verdict.fault for verdict in compare_runs(runs)]
    assert not any(faults), faults


@pytest.mark.long
def test_the_default_run_is_identical_in_all_twelve_modes_without_a_cpp_compiler(tmp_path):
    bert = verified_without_a_cpp_compiler(tmp_path, MODES)["bert"]
    assert len(bert["losses"]) == 100
    assert_the_scale_backs_off_and_grows(bert["skipped"], bert["scales"])


def test_the_command_runs_a_traced_mode_of_each_framework_without_a_cpp_compiler(tmp_path):
    modes = [("torch", "compile"), ("tensorflow", "v1"), ("paddle", "pir")]
    verified_without_a_cpp_compiler(tmp_path, modes, "--workload", "linear", "--mode", "compile,v1,pir")


def test_by_default_bert_and_linear_are_planned_in_all_twelve_modes():
    plan = make_plan(Selection())
    assert plan.cases == [
        Case("bert", "float16", "O2", "exact", 100),
        Case("linear", "float16", "O2", "exact", 4),
    ]
    assert sorted((job.backend, job.mode) for job in plan.jobs if job.cases == plan.cases) == sorted(MODES)


def test_bert_is_identical_through_overflows_and_growths():
    runs = [train(*mode, Case("bert", "float16", "O2", "exact", 30)) for mode in QUICK]
    assert_agree(runs)
    assert_the_scale_backs_off_and_grows(runs[0].skipped, runs[0].scales)


def test_the_readme_shows_the_loss_that_bert_learns_down_to():
    losses = train("torch", "eager", Case("bert", "float16", "O2", "exact", 100)).losses
    assert sum(losses[-10:]) < 0.9 * sum(losses[:10])
    assert f"{losses[-1]:.9g}" in (ROOT / "README.md").read_text()


@pytest.mark.parametrize(
    ("case", "modes"),
    [
        pytest.param(Case("conv", "bfloat16", "O1", "exact", 12), MODES, marks=pytest.mark.long),
        pytest.param(Case("mlp", "float16", "O1", "native", 16), MODES, marks=pytest.mark.long),
        (Case("conv", "bfloat16", "O1", "exact", 12), [*QUICK, ("paddle", "static")]),
        (Case("mlp", "float16", "O1", "native", 16), QUICK),
        pytest.param(Case("mlp", "bfloat16", "O2", "exact", 16), MODES, marks=pytest.mark.long),
        pytest.param(Case("dropout", "float16", "O2", "exact", 20), MODES, marks=pytest.mark.long),
        (Case("mlp", "float32", "O1", "exact", 16), EAGER),
        (Case("conv", "float16", "O2", "exact", 20), EAGER),
        (
            Case("conv", "float32", "O2", "native", 40),
            [("torch", "eager"), ("paddle", "dygraph"), ("paddle", "to_static")],
        ),
        pytest.param(Case("bert", "bfloat16", "O1", "exact", 8), EAGER, marks=pytest.mark.long),
        pytest.param(Case("bert", "bfloat16", "O2", "native", 8), EAGER, marks=pytest.mark.long),
        (Case("bert", "bfloat16", "O1", "exact", 2), EAGER),
        (Case("bert", "bfloat16", "O2", "native", 3), EAGER),
    ],
    ids=lambda value: str(value) if isinstance(value, Case) else len(value),
)
def test_other_types_levels_and_arithmetics(case, modes):
    assert_agree([train(*mode, case) for mode in modes])


def test_a_full_run_chooses_inductor():
    workload = make_workload(Case("mlp", "float16", "O2", "exact", 1))
    plugins().loaded("torch")
    with plugins().workloads["torch"].trainer(workload, "compile", True) as trainer:
        assert trainer.note == "inductor"


@pytest.mark.long
def test_inductor():
    run = train("torch", "compile", Case("mlp", "float16", "O2", "exact", 16), thorough=True)
    assert run.note == "inductor"
    assert_agree([run, train("torch", "eager", run.case)])


@pytest.mark.long
def test_a_users_text(tmp_path):
    (tmp_path / "text").write_text("One fish. Two fish. Red fish. Blue fish.")
    options = (
        "--workload bert --mode eager,dygraph --backend torch paddle --steps 2 --text text --json out.json"
    )
    output_of("-m", "ampbridge", "verify", *options.split(), cwd=tmp_path)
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
    assert len(rows) == 4
