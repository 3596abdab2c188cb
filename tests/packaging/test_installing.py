"""Installed as users install it: outside the checkout, in an environment of its own."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from support import ROOT


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("ampbridge", "plugins", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Source"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.mark.long
def test_a_wheel_a_git_url_and_the_tutorials_backend(source, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    pip, ampbridge, pytest_ = (tmp_path / "env" / "bin" / name for name in ("pip", "ampbridge", "pytest"))
    run(pip, "wheel", "--no-deps", source, cwd=tmp_path)
    (wheel,) = tmp_path.glob("ampbridge-*.whl")
    files = set(zipfile.ZipFile(wheel).namelist())
    assert {f"ampbridge{end}/py.typed" for end in ("", "_torch", "_tensorflow", "_paddle")} <= files
    assert "ampbridge/equivalence/data/opticks.txt" in files

    run(pip, "install", wheel, source / "examples" / "tutorial_backend", "pytest", cwd=tmp_path)
    version = wheel.name.split("-")[1]
    assert run(ampbridge, "--version", cwd=tmp_path).split() == ["ampbridge", version]
    assert (
        run(pip.with_name("python"), "-c", "import ampbridge as a; print(a.__version__)", cwd=tmp_path)
        == f"{version}\n"
    )
    assert "Match: 2 runs in 2 modes" in run(ampbridge, "verify", cwd=tmp_path)
    summary = run(
        pytest_, "-q", "--pyargs", "ampbridge.conformance", "--ampbridge-backend", "tiny", cwd=tmp_path
    )
    assert int(summary.splitlines()[-1].split()[0]) > 100

    run(pip, "uninstall", "--yes", "ampbridge", cwd=tmp_path)
    run(pip, "install", f"git+{source.as_uri()}", cwd=tmp_path)
    assert "Match: 4 runs" in run(ampbridge, "verify", "--workload", "mlp", "--level", "O1,O2", cwd=tmp_path)
