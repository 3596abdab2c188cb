"""The examples in the docs and in docstrings that need torch. They run in this process, to import it once."""

import doctest
import importlib
import re
import runpy

import pytest

from support import ROOT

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
        *("README.md", "docs/api.md", "docs/migration.md", "docs/checkpoints.md", "docs/training.md"),
        pytest.param("docs/huggingface.md", marks=pytest.mark.cpu),
    ],
)
def test_the_page_runs(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks))
    runpy.run_path("page.py", run_name="__main__")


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


def test_the_gan_learns_its_target(capsys):
    runpy.run_path(str(ROOT / "examples" / "gan_torch.py"))
    found = re.findall(r"distance (\S+)  spread (\S+)", capsys.readouterr().out)
    (first, _), (last, spread) = map(float, found[0]), map(float, found[-1])
    assert last < first / 5
    assert 0.25 < spread < 1
