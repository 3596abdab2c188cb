import json
from pathlib import Path

import numpy as np
import pytest

from ampbridge.cli import main


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Run the command on two logs, each given as its text or its losses, and return the JSON."""
    monkeypatch.chdir(tmp_path)

    def run(a, b, *options):
        for name, log in (("a", a), ("b", b)):
            rows = () if isinstance(log, str) else enumerate(np.asarray(log).tolist(), 1)
            text = log if isinstance(log, str) else "step,loss\n" + "".join(f"{i},{x}\n" for i, x in rows)
            Path(name).write_text(text, "utf-8")
        status = main(["compare", "a", "b", "--json", "out.json", "--html", "out.html", *options])
        result = json.loads(Path("out.json").read_text())
        assert status == (0 if result["match"] else 1)
        return result

    return run
