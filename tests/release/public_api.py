"""Describing the public API as plain data, and finding where a later description breaks an earlier one.

A description maps each dotted name to a record. The same code describes the release and this tree.
"""

import argparse
import ast
import importlib
import inspect
import pkgutil
import re
import textwrap
import tomllib
import typing
from unittest import mock

_SPECIAL_METHODS = ("__getitem__", "__contains__", "__iter__", "__len__", "__str__")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def resolve(path):
    """The object at a dotted path, in which `:name` stands for the class in the annotation of `name`.

    So `ampbridge.record:return` is the class of what `record` yields, wherever that class is defined.
    """
    dotted, *hints = path.split(":")
    found = pkgutil.resolve_name(dotted)
    for hint in hints:
        name, _, member = hint.partition(".")
        found = typing.get_type_hints(found)[name]
        while typing.get_args(found):
            found = typing.get_args(found)[0]
        if member:
            found = getattr(found, member)
    return found


def describe(paths):
    """Describe the objects at these paths, with all that a module exports and all that a class holds."""
    records = {}
    for path in paths:
        try:
            found = resolve(path)
        except (ImportError, AttributeError, KeyError):
            continue  # `breaks` reports it as gone.
        if inspect.ismodule(found):
            exports = sorted(getattr(found, "__all__", ()))
            records[path] = {"is": "module", "exports": exports}
            records |= describe(f"{path}.{name}" for name in exports)
        elif inspect.isclass(found) and _is_ours(found):
            records |= _describe_class(path, found)
        elif inspect.isfunction(found):
            records[path] = {"is": "function", "parameters": _parameters(found)}
        else:
            records[path] = {"is": "value"}
    return records


def _is_ours(cls):
    return cls.__module__.startswith("ampbridge")


def _parameters(function, skip=0):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in list(inspect.signature(function).parameters.values())[skip:]
    ]


def _assigned_to_self(cls):
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    stores = [n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)]
    return {node.attr for node in stores if ast.unparse(node.value) == "self"}


def _describe_class(path, cls):
    ours = [base for base in cls.__mro__ if _is_ours(base)]
    defined = {name for base in ours for name in vars(base)}
    declared = {name for base in ours for name in inspect.get_annotations(base)}
    assigned = {name for base in ours for name in _assigned_to_self(base)}
    names = sorted(n for n in defined | declared | assigned if n[0] != "_" or n in _SPECIAL_METHODS)
    if typing.Protocol in cls.__bases__:
        required = names
    elif inspect.isabstract(cls):
        required = sorted(cls.__abstractmethods__ | (declared - defined - assigned))
    else:
        required = []
    bases = {parent.__name__ for base in ours for parent in base.__bases__} - {"object", "ABC", "Protocol"}
    record = {
        "is": "class",
        "bases": sorted(name for name in bases if name[0] != "_"),
        "required": required,
        "hashable": cls.__hash__ is not None,
    }
    if issubclass(cls, tuple):
        record["unpacks as"] = list(cls._fields)
    # Users receive the classes that are reached through an annotation, and never construct them.
    if ":" not in path and typing.Protocol not in cls.__bases__:
        has_constructor = any("__init__" in vars(base) for base in ours)
        record["parameters"] = _parameters(cls.__init__, skip=1) if has_constructor else []
    return {path: record} | {f"{path}.{name}": _describe_member(cls, name, bool(required)) for name in names}


def _describe_member(cls, name, in_interface):
    if not hasattr(cls, name):
        return {"is": "attribute"}
    member = inspect.getattr_static(cls, name)
    if isinstance(member, property):
        return {"is": "attribute", "writable": member.fset is not None}
    if isinstance(member, staticmethod | classmethod):
        return {"is": "static method", "parameters": _parameters(getattr(cls, name))}
    if inspect.isfunction(member):
        return {"is": "method", "parameters": _parameters(member, skip=1), "overridden": in_interface}
    # A number, such as `Backend.pack_limit`, may be tuned. A flag or a name decides behaviour.
    return {"is": "attribute"} | ({"value": repr(member)} if isinstance(member, bool | str | None) else {})


def describe_command(main):
    """Describe the subcommands and arguments of the parser that `main` builds."""
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = SystemExit
        try:
            main([])
        except SystemExit:
            parser = parse.call_args.args[0]
    return _describe_parser(parser.prog, parser)


def _describe_parser(command, parser):
    records, positionals, required = {}, 0, []
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, subparser in action.choices.items():
                records |= _describe_parser(f"{command} {name}", subparser)
            continue
        positionals += not action.option_strings
        names = action.option_strings or [f"argument {positionals}"]
        required += names[:1] if action.required else []
        for name in names:
            records[f"{command} {name}"] = {
                "is": "argument",
                "takes": [type(action).__name__, action.nargs, getattr(action.type, "__name__", None)],
                "value": repr(action.default),
                "choices": action.choices and list(action.choices),
            }
    return {command: {"is": "command", "required": required}} | records


def describe_package(pyproject):
    """Describe the extras and entry points in a pyproject.toml, and what the bundled plugins offer."""
    project = tomllib.loads(pyproject.read_text("utf-8"))["project"]
    records = {"package": {"is": "package", "value": project["name"]}}
    for extra, requirements in project["optional-dependencies"].items():
        installs = {word for line in requirements for word in re.findall(r"(?<![\w.])[a-z][\w-]*", line)}
        records[f"extra {extra}"] = {"is": "extra", "installs": sorted(installs)}
    for group, entries in {"console_scripts": project["scripts"], **project["entry-points"]}.items():
        for name, target in entries.items():
            records[f"entry point {group} {name}"] = {"is": "entry point", "value": target}
    for target in project["entry-points"]["ampbridge"].values():
        plugin = importlib.import_module(target)
        framework, workloads = plugin.ampbridge_framework(), plugin.ampbridge_workloads()
        records[f"backend {framework.name}"] = {
            "is": "backend",
            "modes": list(framework.modes),
            "workloads": list(workloads.names),
        }
    return records


def breaks(released, current):
    """One sentence for each change that could break a program written against `released`."""
    found = []
    for name, old in released.items():
        if name not in current:
            found.append(f"{name} is gone")
        elif old["is"] != "value":
            found += [f"{name} {change}" for change in _changes(old, current[name])]
    return found


def _changes(old, new):
    if old["is"] != new["is"]:
        yield f"has changed from {old['is']} to {new['is']}"
        return
    for key in ("exports", "bases", "installs", "modes", "workloads"):
        yield from (f"has lost {item} from its {key}" for item in old.get(key, ()) if item not in new[key])
    for key in ("value", "takes", "unpacks as"):
        if key in old and old[key] != new.get(key):
            yield f"has changed its {key!r} from {old[key]} to {new.get(key)}"
    for key in ("hashable", "writable"):
        if old.get(key) and not new.get(key, True):
            yield f"is no longer {key}"
    yield from (f"now requires {name}" for name in new.get("required", ()) if name not in old["required"])
    if new.get("choices") and not (old["choices"] and set(old["choices"]) <= set(new["choices"])):
        yield f"now accepts only {new['choices']}"
    if "parameters" in old:
        yield from _parameter_changes(old["parameters"], new["parameters"], old.get("overridden", False))


def _parameter_changes(old, new, overridden):
    unmatched = list(new)
    for position, (name, kind, default) in enumerate(old):
        if kind in _VARIADIC:
            matches = [p for p in new if p[1] == kind]
        elif kind == "POSITIONAL_ONLY":
            matches = [p for p in new[position : position + 1] if p[1] in _POSITIONAL]
        else:
            matches = [p for p in new if p[0] == name]
        if not matches:
            yield f"has lost the parameter {name}"
            continue
        unmatched.remove(match := matches[0])
        if match[1] not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"has made the parameter {name} {match[1]}"
        elif kind in (*_POSITIONAL, "VAR_POSITIONAL") and new.index(match) != position:
            yield f"has moved the parameter {name} from position {position} to {new.index(match)}"
        if default is not None and match[2] != default:
            yield f"has changed the default of {name} from {default} to {match[2] or 'no default'}"
    for name, kind, default in unmatched:
        if default is None and kind not in _VARIADIC:
            yield f"has the new required parameter {name}"
        elif overridden:
            yield f"has the new parameter {name}, which implementations written for the release do not take"
