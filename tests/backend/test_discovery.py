import importlib.util
import textwrap

import pytest

from support import TUTORIAL, lay_out_plugins, output_of, python

FRAMEWORKS = {"torch", "tensorflow", "keras", "paddle", "jax", "flax", "optax"}
HOOK = "from ampbridge.backend import hookimpl\n@hookimpl\n"
BROKEN = {
    "raises": ("raise RuntimeError('out of order')", "out of order"),
    "misspelt": (HOOK + "def ampbridge_framwork(): pass", "ampbridge_framwork"),
    "empty": ("", "hookimpl"),
    "wrong": (HOOK + "def ampbridge_framework(): return 7", "not a Framework"),
    "twin": ("from ampbridge_torch import ampbridge_framework", "already belongs"),
}


def test_importing_ampbridge_and_its_plugins_loads_no_framework():
    script = "import sys, ampbridge.cli, ampbridge.backend.discovery as d; print(*d.plugins().frameworks, *sys.modules)"
    words = output_of("-c", script).split()
    assert sorted(words[:4]) == ["jax", "paddle", "tensorflow", "torch"]
    assert not FRAMEWORKS & set(words[4:])


def test_broken_plugins_are_named_and_the_others_still_work(tmp_path):
    lay_out_plugins(tmp_path, tiny="ampbridge_tiny", **{name: f"plugin_{name}" for name in BROKEN})
    for name, (source, _) in BROKEN.items():
        (tmp_path / f"plugin_{name}.py").write_text(source)
    settings = {"path": [tmp_path, TUTORIAL]}
    lines = output_of("-m", "ampbridge", "backends", **settings).splitlines()
    for name, (_, cause) in BROKEN.items():
        assert any(f"'{name}'" in line and cause in line and "uninstall" in line for line in lines)
    assert ["tiny", "1.0", "eager,", "select", "emulated", "emulated"] in [line.split() for line in lines]
    assert "Match" in output_of("-m", "ampbridge", "verify", "--backend", "tiny", **settings)
    asked = python("-m", "ampbridge", "verify", "--backend", "tiny,raises", **settings)
    assert asked.returncode == 2
    assert "out of order" in asked.stderr
    unknown = python(
        "-c", "from ampbridge import *; MixedPrecision(1, optim.SGD(), Policy('fp16'))", **settings
    )
    assert "out of order" in unknown.stderr


@pytest.mark.parametrize(
    "name",
    ["jax", *(pytest.param(name, marks=pytest.mark.long) for name in ("torch", "tensorflow", "paddle"))],
)
def test_a_framework_that_is_missing_or_will_not_import_fails_the_run(tmp_path, name):
    if importlib.util.find_spec(name) is None:
        assert [name, "not", "installed"] in [
            s.split()[:3] for s in output_of("-m", "ampbridge", "backends").splitlines()
        ]
        missing = python("-m", "ampbridge", "verify", "--backend", name)
        assert (missing.returncode, "pip install" in missing.stderr) == (2, True)
    for module in FRAMEWORKS:
        (tmp_path / f"{module}.py").write_text("raise OSError('libfast.so is gone')")
    done = python("-m", "ampbridge", "verify", "--backend", name, path=[tmp_path])
    assert done.returncode == 2
    assert "libfast.so is gone" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_plugins_scale_rule_is_named_in_policy_files(tmp_path):
    lay_out_plugins(tmp_path, stairs="stairs")
    (tmp_path / "stairs.py").write_text(
        f"from ampbridge.conformance.test_scale import Staircase\n{HOOK}def ampbridge_scale_rules(): return [Staircase]"
    )
    (tmp_path / "in.toml").write_text("dtype = 'fp16'\nloss_scale = { kind = 'staircase', rise = 3 }")
    script = """
        from ampbridge import *
        save_policy(load_policy("in.toml"), "out.json")
        print(load_policy("out.json").loss_scale)
    """
    assert output_of("-c", textwrap.dedent(script), cwd=tmp_path, path=[tmp_path]) == "Staircase(rise=3)\n"
