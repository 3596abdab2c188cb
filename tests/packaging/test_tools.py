"""The scripts behind `make test-full` and `make test-gpu` say what is missing when they cannot run."""

import sys

from support import ROOT, python

CONDA_INSTALL = ROOT / "tools" / "conda_install.py"


def install_with(micromamba, folder):
    """Run conda_install.py with this shell script as the only conda program, or with none."""
    if micromamba is not None:
        (folder / "micromamba").write_text(f"#!/bin/sh\n{micromamba}\n")
        (folder / "micromamba").chmod(0o755)
    return python(CONDA_INSTALL, folder / "env", "python=3.13", "pytest", env={"PATH": str(folder)})


def test_a_machine_without_conda_is_told_what_to_install(tmp_path):
    done = install_with(None, tmp_path)
    assert done.returncode == 1
    assert "python=3.13 from conda-forge, and none of micromamba, mamba, conda is on the PATH" in done.stderr


def test_a_release_that_conda_cannot_find_is_named_with_condas_reason(tmp_path):
    done = install_with("echo 'nothing provides it' >&2; exit 1", tmp_path)
    assert done.returncode == 1
    assert "nothing provides it\n\nCannot install python=3.13 from conda-forge" in done.stderr


def test_the_gpu_tests_name_the_packages_that_a_python_lacks():
    done = python("-I", "-S", ROOT / "tools" / "gpu" / "check.py")
    assert done.returncode == 1
    assert done.stderr.startswith(
        f"{sys.executable} lacks torch, numpy, ml_dtypes, pluggy, safetensors, pytest."
    )
