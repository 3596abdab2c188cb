"""The examples in the docs and in docstrings that need torch. They run in this process, to import it once."""

import doctest
import importlib
import re
import runpy
import sys

import pytest
import torch

import ampbridge
from support import ROOT, python_blocks, run_page

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


def modules_with_torch_examples():
    for folder, package in ((ROOT, "ampbridge"), (ROOT / "plugins", "ampbridge_torch")):
        for path in sorted((folder / package).rglob("*.py")):
            if re.search(r">>> (import|from) .*torch", path.read_text()):
                yield ".".join(path.relative_to(folder).with_suffix("").parts)


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page",
    [
        *("docs/api.md", "docs/migration.md", "docs/checkpoints.md", "docs/training.md"),
        pytest.param("docs/huggingface.md", marks=pytest.mark.cpu),
    ],
)
def test_the_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(python_blocks(page)))
    runpy.run_path("page.py", run_name="__main__")


@pytest.mark.cpu
@pytest.mark.skipif("simulated_cuda" in sys.modules, reason="the simulated device has no pinned memory")
def test_the_readmes_loop_and_trainer_train():
    loop, _, trainer = python_blocks("README.md")
    exec(loop, names := {})
    assert names["report"].applied
    exec(trainer, names := {})
    (run,) = [amp for amp in names["ampbridge"].MixedPrecision.running() if names["model"] in amp.models]
    assert run.state_dict()["counter/updates"] > 0


def test_the_guide_to_a_nan_cures_a_run():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)), torch.ones(2, 4)
    torch.nn.init.constant_(model[0].bias, 1e5)
    names = {"ampbridge": ampbridge, "model": model, "optimizer": ampbridge.optim.Adam(), "x": x, "y": 0}
    names["amp"] = ampbridge.MixedPrecision(model, names["optimizer"], ampbridge.Policy("float16"))
    names["loss_fn"] = lambda x, y: model(x).mean() * 1e-6
    with pytest.warns(ampbridge.AmpWarning, match="diagnose"):
        exec("\n".join(python_blocks("docs/diagnose.md")), names)
    assert names["amp"].step(names["loss_fn"], x, 0).applied


@pytest.mark.parametrize(
    "module",
    [  # The Trainer places its model and batches itself.
        pytest.param(module, marks=[pytest.mark.cpu] if "huggingface" in module else [])
        for module in modules_with_torch_examples()
    ],
)
def test_the_docstrings_examples_run(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed


def test_the_search_for_examples_finds_the_main_ones():
    main = {"ampbridge.mixed_precision", "ampbridge_torch.integrations.lightning"}
    assert main <= set(modules_with_torch_examples())


@pytest.mark.long
def test_the_gan_learns_its_target(capsys):
    runpy.run_path(str(ROOT / "examples" / "gan_torch.py"))
    found = re.findall(r"distance (\S+)  spread (\S+)", capsys.readouterr().out)
    (first, _), (last, spread) = map(float, found[0]), map(float, found[-1])
    assert last < first / 5
    assert 0.25 < spread < 1


def test_the_page_on_precisions_runs(tmp_path):
    output = run_page("docs/precision.md", tmp_path)
    assert "2  -    in half_layers" in output
    assert "FP8's error in" in output
