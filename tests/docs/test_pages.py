import re

import pytest

from ampbridge import DynamicScale, load_policy, presets
from support import ROOT, run_page

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_page_on_scalers_runs(tmp_path):
    run_page("docs/scalers.md", tmp_path)


def test_the_policy_file_in_the_reference_loads(tmp_path):
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "api.md").read_text(), re.DOTALL)
    (tmp_path / "policy.toml").write_text(text)
    assert load_policy(tmp_path / "policy.toml").loss_scale == presets.megatron(2**20)


def test_the_migration_page_has_a_working_line_for_every_preset():
    lines = re.findall(r"^\|[^|]+\| `(\w+\(.*?\))` \|", (ROOT / "docs" / "migration.md").read_text(), re.M)
    rules = [eval(line, vars(presets).copy()) for line in lines if line.partition("(")[0] in presets.__all__]
    assert len({rule.dialect for rule in rules if isinstance(rule, DynamicScale)}) == 17


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_files_that_the_architecture_names_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    named = [path for path in re.findall(r"`([\w/]+(?:\.py|/))`", page) if "NAME" not in path]
    files = [
        path.as_posix() for top in ("ampbridge", "plugins", "tests") for path in (ROOT / top).rglob("*.py")
    ]
    assert len(named) > 40
    assert [path for path in named if not any(f"/{path}" in file for file in files)] == []
