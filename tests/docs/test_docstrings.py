import doctest
import inspect
import re
from typing import Protocol

import pytest

import ampbridge
import ampbridge.backend

USERS = [ampbridge, ampbridge.optim, ampbridge.presets]


def public(modules):
    found = (getattr(module, name) for module in modules for name in module.__all__)
    callables = (x for x in found if inspect.isfunction(x) or inspect.isclass(x))
    return list(dict.fromkeys(x for x in callables if x.__module__.startswith("ampbridge")))


def gaps(name, thing, text):
    """What `text` lacks as the docstring of `thing`."""
    if not text or text.startswith(f"{name}("):  # The second is what dataclasses make up.
        return [f"{name} has no docstring"]
    arguments = set(inspect.signature(thing).parameters) - {"self"} if callable(thing) else ()
    return [f"{name} does not name {a}" for a in sorted(arguments) if not re.search(rf"\b{a}\b", text)]


def gaps_of_class(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ampbridge")]
    takes_arguments = any("__init__" in vars(base) for base in ours) and Protocol not in kind.__mro__
    text = kind.__doc__ and "\n".join(base.__doc__ or "" for base in ours)
    found = gaps(kind.__name__, kind.__init__ if takes_arguments else None, text)
    for name in sorted({name for base in ours for name in vars(base) if not name.startswith("_")}):
        member = getattr(kind, name)
        if inspect.isroutine(member) or isinstance(member, property):
            found += gaps(f"{kind.__name__}.{name}", member, inspect.getdoc(member))
    return found


@pytest.mark.parametrize("thing", public([*USERS, ampbridge.backend]), ids=lambda x: x.__name__)
def test_docstrings_name_every_argument(thing):
    is_class = inspect.isclass(thing)
    assert (gaps_of_class(thing) if is_class else gaps(thing.__name__, thing, thing.__doc__)) == []


@pytest.mark.parametrize(
    "function",
    [x for x in public([*USERS, ampbridge.backend]) if inspect.isfunction(x)],
    ids=lambda x: x.__name__,
)
def test_docstrings_give_the_result(function):
    assert inspect.signature(function).return_annotation is None or "Returns:" in function.__doc__


def examples():
    """Those that need torch run with its plugin's tests."""
    found = [test for thing in public(USERS) for test in doctest.DocTestFinder().find(thing)]
    return [test for test in found if test.examples and "import torch" not in test.docstring]


@pytest.mark.parametrize("example", examples(), ids=lambda example: example.name)
def test_examples_run(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doctest.DebugRunner().run(example)


def test_the_main_names_have_an_example():
    main = "MixedPrecision Policy DynamicScale Logger load_policy copy_weights record"
    things = [getattr(ampbridge, name) for name in main.split()] + [ampbridge.optim.AdamW]
    assert [thing.__name__ for thing in things if ">>> " not in thing.__doc__] == []
