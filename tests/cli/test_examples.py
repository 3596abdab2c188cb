"""The examples in the docstrings behind the commands. They write files, so they run in a scratch folder."""

import doctest

import pytest

from ampbridge.comparison import compare
from ampbridge.equivalence import workloads
from ampbridge.files import policy_file


@pytest.mark.parametrize("module", [compare, workloads, policy_file], ids=lambda module: module.__name__)
def test_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed
