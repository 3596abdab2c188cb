"""The checker itself: it names each deliberate break, and allows each compatible change."""

import sys

import pytest

from release.pins import differences
from release.public_api import breaks, describe, describe_command, describe_package
from support import ROOT

SAMPLE = """
import argparse
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, Protocol

__all__ = ["Base", "Error", "Reader", "Run", "Settings", "train"]

class Error(ValueError): pass

class Row(NamedTuple):
    layer: str

class Reader(Protocol):
    def read(self): ...

@dataclass(frozen=True)
class Settings:
    dtype: str
    level: str = "O1"

class Base(ABC):
    name: str
    overlaps = False
    @abstractmethod
    def cell(self, shape): ...
    def peaks(self): ...

class Run:
    def __init__(self):
        self.steps = 0
    @property
    def lr(self): ...
    @lr.setter
    def lr(self, value): ...
    @staticmethod
    def fetches(report): ...
    def step(self, loss_fn, *batch, **options): ...

def train(model, steps=1, *, scale=None) -> list[Row]: ...

def main(arguments):
    parser = argparse.ArgumentParser("tool")
    compare = parser.add_subparsers().add_parser("compare")
    compare.add_argument("path")
    compare.add_argument("--mark", choices=".,")
    compare.add_argument("--pair", action="append")
    parser.parse_args(arguments)
"""

BREAKS = [
    (', "train"]', "]", "ampbridge_sample has lost train from its exports"),
    ("def train", "def fit", "train is gone"),
    ("steps=1", "count=1", "train has lost the parameter steps"),
    ("steps=1", "steps=2", "train has changed the default of steps from 1 to 2"),
    ("steps=1", "steps", "train has changed the default of steps from 1 to no default"),
    ("steps=1, *", "*, steps=1", "train has made the parameter steps KEYWORD_ONLY"),
    ("model, steps", "model, /, steps", "train has made the parameter model POSITIONAL_ONLY"),
    ("steps=1", "seed=0, steps=1", "train has moved the parameter steps from position 1 to 2"),
    ("scale=None", "scale=None, seed", "train has the new required parameter seed"),
    ("loss_fn, *batch", "loss_fn, weight=1, *batch", "Run.step has moved the parameter batch"),
    (", **options", "", "Run.step has lost the parameter options"),
    ("self.steps", "self.count", "Run.steps is gone"),
    ("    @lr.setter\n    def lr(self, value): ...\n", "", "Run.lr is no longer writable"),
    (
        "@staticmethod\n    def fetches(",
        "def fetches(self, ",
        "fetches has changed from static method to method",
    ),
    ("    dtype: str", "    dtype: str\n    seed: int", "Settings has the new required parameter seed"),
    ("frozen=True", "", "Settings is no longer hashable"),
    ("Error(ValueError)", "Error(Exception)", "Error has lost ValueError from its bases"),
    ("def peaks", "@abstractmethod\n    def peaks", "Base now requires peaks"),
    ("    name: str", "    name: str\n    module: str", "Base now requires module"),
    ("overlaps = False", "overlaps = True", "Base.overlaps has changed its 'value' from False to True"),
    ("self, shape", "self, shape, fill=0", "Base.cell has the new parameter fill"),
    ("def read(self): ...", "def read(self): ...\n    def close(self): ...", "Reader now requires close"),
    ("layer: str", "layer: str\n    share: float = 0", "train:return has changed its 'unpacks as'"),
    ('"compare"', '"diff"', "tool compare is gone"),
    ("--pair", "--pairs", "tool compare --pair is gone"),
    ('"append"', '"store"', "tool compare --pair has changed its 'takes'"),
    ('".,"', '"."', "tool compare --mark now accepts only ['.']"),
    ('"append"', '"append", required=True', "tool compare now requires --pair"),
]
COMPATIBLE = [
    ("steps=1", "steps=1, seed=0"),
    ("*, scale=None", "scale=None, *, seed=0"),
    ("model, steps", "model=None, steps"),
    ("*batch, **options", "*inputs, weight=1, **keywords"),
    ('"train"]', '"train", "main"]'),
    ('level: str = "O1"', 'level: str = "O1"\n    seed: int = 0'),
    ("    name: str", "    name: str\n    limit: int = 4\n    def hook(self): ..."),
    ("    @abstractmethod\n", ""),
    ("class Base(ABC):\n    name: str", "class Named(ABC):\n    name: str\nclass Base(Named):"),
    ("def __init__(self):\n        self.steps = 0", "@property\n    def steps(self): ..."),
    ("Row", "LayerRow"),
    ('".,")', '".,;")\n    compare.add_argument("--html")'),
]


@pytest.fixture
def breaks_of(tmp_path, monkeypatch):
    """What the checker says when one piece of the sample's source is replaced."""

    def described(folder, source):
        folder.mkdir()
        (folder / "ampbridge_sample.py").write_text(source)
        monkeypatch.syspath_prepend(folder)
        records = describe(["ampbridge_sample", "ampbridge_sample.train:return"])
        return records | describe_command(sys.modules.pop("ampbridge_sample").main)

    def check(old, new):
        assert old in SAMPLE
        return breaks(
            described(tmp_path / "old", SAMPLE), described(tmp_path / "new", SAMPLE.replace(old, new))
        )

    return check


@pytest.mark.parametrize(("old", "new", "message"), BREAKS, ids=[case[2] for case in BREAKS])
def test_a_break_is_named(breaks_of, old, new, message):
    assert message in "\n".join(breaks_of(old, new))


@pytest.mark.parametrize(("old", "new"), COMPATIBLE)
def test_a_compatible_change_is_allowed(breaks_of, old, new):
    assert breaks_of(old, new) == []


def test_a_lost_extra_and_a_moved_entry_point_are_named(tmp_path):
    text = (ROOT / "pyproject.toml").read_text("utf-8")
    changed = text.replace("\ntensorflow-cpu =", "\ncpu =").replace("cli:main", "cli:run")
    (tmp_path / "pyproject.toml").write_text(changed, "utf-8")
    assert breaks(*(describe_package(folder / "pyproject.toml") for folder in (ROOT, tmp_path))) == [
        "extra tensorflow-cpu is gone",
        "entry point console_scripts ampbridge has changed its 'value' from ampbridge.cli:main to ampbridge.cli:run",
    ]


def test_an_outcome_may_gain_keys_but_not_lose_or_change_them():
    released = {"state": {"a": 1}, "steps": [1.0, 2.0]}
    assert differences(released, {"state": {"a": 1, "b": 2}, "steps": [1.0, 2.0]}) == []
    assert differences(released, {"state": {}, "steps": [1.0, 2.5]}, "it") == [
        "it['state'] lacks 'a'",
        "it['steps'][1] was 2.0, and is now 2.5",
    ]
    assert differences([1, 2], [1], "it") == ["it was [1, 2], and is now [1]"]
