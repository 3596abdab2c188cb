"""The rules of docs/architecture.md about what may import what. Imports inside functions or for types count."""

import ast
import graphlib

import pytest

from support import ROOT

LAYERS = ["spec", "backend", "layouts", "files", "training", "diagnosis", "mixed_precision"]
LAYERS += ["comparison", "porting", "equivalence", "conformance", "cli"]
FRAMEWORKS = {"torch", "tensorflow", "keras", "paddle", "jax", "flax", "optax", "equinox"}
PLUGINS = sorted(path.name for path in (ROOT / "plugins").glob("ampbridge_*"))
FILES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, pattern in ((ROOT, "ampbridge/**/*.py"), (ROOT / "plugins", "**/*.py"))
    for path in base.glob(pattern)
}


def imports_of(module):
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in FILES else node.module for name in names}
    return found


IMPORTS = {module: imports_of(module) for module in FILES}


def inside(package):
    modules = [module for module in FILES if f"{module}.".startswith(f"{package}.")]
    assert modules
    return [(module, name) for module in modules for name in IMPORTS[module]]


def test_every_folder_of_the_core_is_a_layer():
    folders = {path.parent.name for path in (ROOT / "ampbridge").glob("*/__init__.py")}
    assert folders == set(LAYERS) - {"mixed_precision"}


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_before_it(layer):
    allowed = {f"ampbridge.{name}" for name in LAYERS[: LAYERS.index(layer) + 1]}
    if LAYERS.index(layer) > LAYERS.index("porting"):
        allowed |= {"ampbridge", "ampbridge.optim", "ampbridge.presets"}
    for module, name in inside(f"ampbridge.{layer}"):
        assert name.split(".")[0] not in {*FRAMEWORKS, *PLUGINS}, f"{module} imports {name}"
        if name.startswith("ampbridge"):
            assert ".".join(name.split(".")[:2]) in allowed, f"{module} imports {name}"


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_imports_only_what_an_outside_plugin_could(plugin):
    public = {
        "ampbridge",
        "ampbridge.optim",
        "ampbridge.presets",
        "ampbridge.backend",
        "ampbridge.backend.refusals",
    }
    for module, name in inside(plugin):
        if name.startswith("ampbridge") and name.split(".")[0] != plugin:
            assert name in public, f"{module} imports {name}"


@pytest.mark.parametrize("package", ["ampbridge", *PLUGINS])
def test_there_is_no_import_circle(package):
    graph = graphlib.TopologicalSorter()
    for module, name in inside(package):
        graph.add(module, name)
    graph.prepare()


@pytest.mark.parametrize("plugin", PLUGINS)
def test_every_plugin_has_the_same_tree(plugin):
    shared = "backend model ops state optimizers compiling replicas layout gradients devices kernels private"
    shared += " autocast.context autocast.operations autocast.rounding autocast.native autocast.exact"
    shared += " integrations testing.kit testing.workloads"
    assert [name for name in shared.split() if f"{plugin}.{name}" not in FILES] == []
