import pytest

from support import run_page


@pytest.mark.parametrize("page", ["README.md", "docs/migration.md", "docs/checkpoints.md"])
def test_the_page_runs(page, tmp_path):
    run_page(page, tmp_path)
