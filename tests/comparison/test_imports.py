"""The exact comparison can be read without the heuristics, because it imports none of them."""

import ast
import importlib.util

import pytest

from support import ROOT

PACKAGE = "ampbridge.comparison"
MAY_IMPORT = {
    "result": set(),
    "recordings": {"result"},
    "exact": {"result", "recordings"},
    "drift": {"result", "recordings", "exact"},
    "logs": {"result", "recordings", "exact", "drift"},
    "report": {"result", "recordings", "exact"},
    "compare": {"result", "recordings", "exact", "drift", "logs"},
    "__init__": set(),
}


def imported_names(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def parts_and_their_imports():
    folder, found = ROOT / "ampbridge" / "comparison", {}
    for path in folder.rglob("*.py"):
        part = path.relative_to(folder).parts[0].removesuffix(".py")
        inner = {name.split(".")[2] for name in imported_names(path) if name.startswith(f"{PACKAGE}.")}
        found.setdefault(part, set()).update(inner - {part})
    return found


def test_every_part_has_a_rule_and_imports_are_seen():
    found = parts_and_their_imports()
    assert found.keys() == MAY_IMPORT.keys()
    assert found["exact"] == {"result", "recordings"}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_it_may(part):
    assert parts_and_their_imports()[part] <= MAY_IMPORT[part]
