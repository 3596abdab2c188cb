"""`make test-gpu`, on a machine whose GPU is the simulated device. The tox environment `rehearsal` runs all of it."""

import re
import runpy
import textwrap

import pytest

from support import ROOT, python

TOOLS, SITE = ROOT / "tools" / "gpu", ROOT / "tests" / "simulated_cuda" / "site"
OPTIONAL = runpy.run_path(str(TOOLS / "check.py"))["OPTIONAL"]
ABSENT = ["tomli_w", "charset_normalizer", "rich", *(name for names in OPTIONAL.values() for name in names)]
ONE_TEST = ["-k", "test_the_model_holds_the_average_for_a_block"]


@pytest.fixture
def machine(tmp_path):
    """Run a tool where only the required packages are installed. `fault` is code that each process on the GPU runs."""

    def run(tool, *arguments, fault="pass", **env):
        lines = ["import runpy, sys", f"sys.modules.update(dict.fromkeys({ABSENT}))"]
        lines += [
            f"runpy.run_path({str(SITE / 'sitecustomize.py')!r})",
            "if 'simulated_cuda' in sys.modules:",
        ]
        lines += [textwrap.indent(textwrap.dedent(fault), "    ")]
        (tmp_path / "sitecustomize.py").write_text("\n".join(lines))
        done = python(TOOLS / tool, *arguments, path=[tmp_path, ROOT / "benchmarks"], env=env, cwd=tmp_path)
        return done.returncode, done.stdout + done.stderr

    return run


def test_without_a_gpu_it_says_so_and_fails(machine):
    status, output = machine("check.py", CUDA_VISIBLE_DEVICES="")
    assert status == 1
    assert output.startswith("There is no GPU: torch 2.")


def test_it_runs_the_tests_and_compares_the_devices(machine):
    status, output = machine("check.py", "--part", "tests", "exact", "--steps", 2, "--jobs", 2, *ONE_TEST)
    assert status == 0, output
    assert output.startswith("Simulated CUDA device, torch 2.")
    assert len(re.findall(r"^1 passed", output, re.M)) == 1
    assert output.count("identical") == 10
    assert "Left out for lack of lightning: tests/plugins/torch/integrations/test_lightning.py" in output


@pytest.mark.long
def test_it_times_a_transformer_beside_grad_scaler(machine):
    status, output = machine("speed.py", "small", "--rounds", 1)
    assert status == 0, output
    peaks = re.findall(r"^(?:GradScaler|ampbridge O[12]) +\S+ +\S+ +(\S+)", output, re.M)
    # 0.2M parameters, each with a gradient and two moments, come to 3.05 MiB.
    assert [3 < float(peak) < 6 for peak in peaks] == [True] * 3, output


def test_a_part_that_is_too_slow_is_stopped(machine):
    status, output = machine("check.py", "--part", "exact", "--minutes", 0.001)
    assert status == 1
    assert "exact ran out of time" in output.splitlines()[-1]


@pytest.mark.long
def test_selecting_no_test_fails(machine):
    status, output = machine("check.py", "--part", "tests", "--jobs", 1, "-k", "no_such_test")
    assert status == 1
    assert "tests 1 of 1 ended with status 5" in output.splitlines()[-1]


@pytest.mark.long
def test_a_device_that_computes_otherwise_fails(machine):
    fault = """
        import torch
        tanh = torch.tanh
        torch.tanh = lambda x: tanh(x) * 1.001
    """
    status, output = machine("check.py", "--part", "exact", "--steps", 2, fault=fault)
    assert status == 1
    assert re.findall(r"^(\w+) float16 .* DIFFERENT", output, re.M) == ["bert", "mlp"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ("amp.step(loss_fn, *kept.setdefault('batch', batch)[:2], batch[2])", "the losses are"),
        ("kept.setdefault('report', amp.step(loss_fn, *batch))", "the loss scales are"),
    ],
    ids=["replays a batch", "gives one report"],
)
def test_a_compiled_step_that_is_unsafe_under_graphs_fails(machine, step, complaint):
    fault = f"""
        import ampbridge
        kept = {{}}
        ampbridge.MixedPrecision.compile = lambda amp, loss_fn, **_: lambda *batch: {step}
    """
    status, output = machine("speed.py", "small", "--compiler", "eager", fault=fault)
    assert status == 1
    assert f"ampbridge O1: {complaint}" in output
