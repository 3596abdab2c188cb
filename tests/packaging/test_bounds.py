"""The plugins, the package's bounds and the tox matrix name the same oldest releases."""

import re
import tomllib

import pytest

from ampbridge.backend.discovery import plugins
from ampbridge.backend.releases import numbers
from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TOX = (ROOT / "tox.ini").read_text()
MODULES = {"pytorch": "torch", "tensorflow-cpu": "tensorflow", "paddlepaddle": "paddle"}


def by_module(pairs):
    return {MODULES.get(package, package): numbers(release)[:2] for package, release in pairs}


def needed_by(backend):
    return by_module(plugins().frameworks[backend].oldest_releases.items())


@pytest.mark.parametrize("extra", ["torch", "tensorflow", "tensorflow-cpu", "paddle"])
def test_an_extra_asks_for_what_its_plugin_needs(extra):
    bounds = [requirement.split(">=") for requirement in PROJECT["optional-dependencies"][extra]]
    assert by_module(bounds) == needed_by(extra.removesuffix("-cpu"))


@pytest.mark.parametrize("backend", ["torch", "tensorflow", "paddle"])
def test_the_oldest_environment_has_the_oldest_releases(backend):
    lines = " ".join(re.findall(rf"^ +{backend}-oldest:(.*)", TOX, re.M))
    assert needed_by(backend).items() <= by_module(re.findall(r"([\w-]+)==?([\d.]+)", lines)).items()


def test_the_matrix_runs_every_python_that_the_package_names():
    named = re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"]))
    assert set(re.findall(r"python=(3\.\d+)", TOX)) == set(named)
    assert PROJECT["requires-python"] == f">={named[0]}"
