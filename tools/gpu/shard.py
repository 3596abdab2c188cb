"""`shard.py I N [pytest's arguments]` runs the I-th of N shares of the tests, counted from 0."""

import os
import sys

import pytest


class Shard:
    """Deals out whole files, so that each module's fixtures are made once. The longest go first."""

    def __init__(self, index: int, count: int) -> None:
        self._index, self._count, self.selected = index, count, 0

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        paths, self.selected = [item.path for item in items], len(items)
        own = sorted(set(paths), key=lambda path: (-paths.count(path), path))[self._index :: self._count]
        items[:] = [item for item in items if item.path in own]


if __name__ == "__main__":
    shard = Shard(int(sys.argv[1]), int(sys.argv[2]))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # A GPU's image has many, and some load a framework.
    status = pytest.main(["-p", "ampbridge.conformance.plugin", *sys.argv[3:]], plugins=[shard])
    # An empty share is no fault if another has tests.
    sys.exit(0 if status == pytest.ExitCode.NO_TESTS_COLLECTED and shard.selected else status)
