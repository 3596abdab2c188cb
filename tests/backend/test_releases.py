"""A release that is too old, and a mode that a release cannot offer, as a user meets them."""

import json
import textwrap

import pytest

from support import TUTORIAL, lay_out_plugins, output_of, python

PLUGIN = """
    import ampbridge_tiny as tiny
    from ampbridge.backend import hookimpl

    class Dated(tiny.Tiny):
        modes = ("eager", "select", "warp")
        usual_mode = "warp"
        oldest_releases = {"engine": "2.6", "layers": "3.6"}

        def unavailable_modes(self):
            import engine

            return dict.fromkeys(engine.LACKS, "It needs engine 2.12 or later.")

    @hookimpl
    def ampbridge_framework():
        return Dated()

    ampbridge_workloads = tiny.ampbridge_workloads
"""
TRAIN = """
import ampbridge as a, tinynet
amp = a.MixedPrecision(tinynet.Model({"w": tinynet.Parameter([1.0])}), a.optim.SGD(), a.Policy("float16"))
"""
REFUSAL = "tiny 1.0 cannot offer the mode 'warp'. It needs engine 2.12 or later."


@pytest.fixture
def install(tmp_path):
    """Lay out a framework of two modules, one of which comes in a package with another name."""

    def lay_out(engine="2.6.0", layers="3.6.0", lacks=("warp",), source=""):
        lay_out_plugins(tmp_path, tiny="dated")
        (tmp_path / "dated.py").write_text(textwrap.dedent(PLUGIN))
        (tmp_path / "engine.py").write_text(f"__version__, LACKS = {engine!r}, {lacks!r}\n{source}")
        (tmp_path / "layers.py").write_text(f"__version__ = {layers!r}")
        # Listing the backends would take seconds to import these.
        for real in ("torch", "tensorflow", "paddle", "jax"):
            (tmp_path / f"{real}.py").write_text("raise ImportError")
        metadata = tmp_path / "engine_gpu-0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: engine-gpu\nVersion: {engine}\n")
        (metadata / "top_level.txt").write_text("engine")
        return {"path": [tmp_path, TUTORIAL], "cwd": tmp_path}

    return lay_out


@pytest.mark.parametrize(
    ("releases", "words"),
    [
        ({"engine": "2.5.1+cu121"}, ["engine 2.6 or later", "has 2.5.1+cu121", "'engine-gpu>=2.6'"]),
        pytest.param(
            {"engine": "1.13", "source": "raise ImportError('built for NumPy 1')"},
            ["engine 2.6 or later"],
            marks=pytest.mark.long,
        ),
        pytest.param(
            {"layers": "3.5.0"}, ["layers 3.6 or later", "has 3.5.0", "'layers>=3.6'"], marks=pytest.mark.long
        ),
    ],
    ids=["another package name", "it does not import", "a second module"],
)
def test_a_release_that_is_too_old_is_told_which_it_needs(install, releases, words):
    settings = install(**releases)
    listing = output_of("-m", "ampbridge", "backends", **settings)
    assert ["tiny", "too", "old"] in [line.split()[:3] for line in listing.splitlines()]
    conformance = ["-m", "pytest", "--pyargs", "ampbridge.conformance.test_modes", "--ampbridge-backend=tiny"]
    for command in (["-c", TRAIN], ["-m", "ampbridge", "verify", "--backend", "tiny"], conformance):
        done = python(*command, **settings)
        said = done.stdout + done.stderr
        assert done.returncode != 0
        assert [word for word in words if word not in said] == []
        assert "Install its framework" not in said


@pytest.mark.parametrize("release", ["2.6", "2.10.0", "2.6.0a0+git1234", "3.0.0-rc1", "0.0.0", "unknown"])
def test_later_releases_previews_and_builds_from_source_are_taken(install, release):
    assert output_of("-c", TRAIN + "print(amp.framework)", **install(engine=release)) == "tiny\n"


def test_a_supported_release_that_does_not_import_shows_its_first_error(install):
    source = (
        "import sys\nfirst, sys.tried = not hasattr(sys, 'tried'), True\nraise OSError(f'first: {first}')"
    )
    assert "OSError: first: True" in python("-c", TRAIN, **install(source=source)).stderr


def test_a_model_that_an_old_release_cannot_be_asked_about_names_the_release(install):
    script = "import tinynet\ndel tinynet.Model\n" + TRAIN.replace("tinynet.Model", "dict")
    assert "engine 2.6 or later" in python("-c", script, **install(engine="2.5")).stderr


@pytest.mark.parametrize("mode", ["warp", None])
def test_compile_refuses_an_unavailable_mode_by_name(install, mode):
    done = python(
        "-c", f"{TRAIN}amp.compile(print, 'select')\nprint('made')\namp.compile(print, {mode!r})", **install()
    )
    assert done.stdout == "made\n"
    assert f"{REFUSAL} The modes that it has are eager, select." in done.stderr


def test_the_commands_name_an_unavailable_mode(install, tmp_path):
    settings, verify = install(), ["-m", "ampbridge", "verify", "--backend", "tiny"]
    listing = output_of("-m", "ampbridge", "backends", **settings)
    assert ["tiny", "1.0", "eager,", "select", "emulated", "emulated"] in map(str.split, listing.splitlines())
    assert REFUSAL in listing
    table = output_of(*verify, "--json", "runs.json", **settings)
    assert f"Left out: {REFUSAL}" in table
    assert "Match: 2 runs in 2 modes" in table
    assert list(json.loads((tmp_path / "runs.json").read_text())["refused"]) == ["tiny warp"]
    asked = python(*verify, "--mode", "eager,select,warp", **settings)
    assert (asked.returncode, REFUSAL in asked.stderr) == (2, True)


def test_verify_finds_no_match_in_the_one_mode_that_is_left(install):
    done = python("-m", "ampbridge", "verify", "--backend", "tiny", **install(lacks=("select", "warp")))
    assert done.returncode == 2
    assert "nothing to compare" in done.stderr
    assert REFUSAL in done.stderr


def test_the_conformance_tests_name_the_mode_that_they_leave_out(install):
    tests = ["ampbridge.conformance.test_modes", "ampbridge.conformance.test_workloads"]
    said = output_of("-m", "pytest", "-q", "--pyargs", *tests, "--ampbridge-backend=tiny", **install())
    assert f"ampbridge left out a mode: {REFUSAL}" in said
    assert said.splitlines()[-1].startswith("5 passed in")
