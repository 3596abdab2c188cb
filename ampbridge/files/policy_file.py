"""Policies as TOML or JSON files, read as people save and type them. docs/api.md has the format."""

import dataclasses
import json
import math
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ampbridge.backend.discovery import plugins
from ampbridge.files.parsing import DEEPEST_NESTING, TOO_DEEP, TOO_LONG, BeyondLimit, parse_json
from ampbridge.files.text import read_text, write_text
from ampbridge.spec import checks, presets
from ampbridge.spec.errors import SettingError
from ampbridge.spec.formats import FORMATS
from ampbridge.spec.policy import Policy
from ampbridge.spec.scale import ScaleRule

VERSION = 1
SIZE_LIMIT = 2**20

_TEXT_SETTINGS = ("dtype", "level", "allow_layers", "deny_layers", "half_layers", "dialect")
_NEWER = ("rounding", "half_layers")
"""These are written only if they are set, so that a release that lacks them reads every other policy."""
_CHOICES = ("kind", "preset", "forgive_on")
_NUMBER = r"[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_POWER = r"(\d{1,9}(?:\.\d{1,9})?) *(?:\*\*|\^) *(?:\(([-+]?\d{1,4})\)|([-+]?\d{1,4}))"
# Strings and comments are matched first, so that nothing inside them is touched. One that is never closed
# matches too, or the search would start again at each quote inside it.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_LONG_STRING = r'"{3}(?:[^"\\]|\\[\s\S]|"(?!""))*+"{0,5}'
_LITERAL = r"'{3}(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?"
_TEXT = re.compile(rf"{_LONG_STRING}|{_STRING}|{_LITERAL}|#.*")
_LOOSE_VALUE = re.compile(
    rf"""(?P<kept>{_TEXT.pattern})|(?P<lead>[=:][ \t]*+)"""
    rf"""(?P<value>{_POWER}|[A-Za-z][\w.]*)(?=[ \t]*(?:[,}}\#\n]|\Z))"""
)
_NOT_JSON = re.compile(rf"({_STRING})|(?://|#).*|,(?=(?:\s|(?://|#).*)*+[]}}])")
_DEEP_KEY = re.compile(rf"(?:\.[\w \t-]*+){{{DEEPEST_NESTING}}}")
_WORDS: dict[str, object] = {"true": True, "false": False, "none": None, "null": None}


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy from a file. docs/api.md describes the format.

    Args:
        path: A TOML or JSON file of at most 1 MiB.

    Returns:
        The policy. Settings that the file leaves out have their defaults.

    Raises:
        SettingError: The file cannot be read, or holds an unknown or invalid setting.

    Example:
        >>> _ = Path("policy.toml").write_text('dtype = "float16"\\nloss_scale = 2**10\\n')
        >>> load_policy("policy.toml") == Policy("float16", loss_scale=1024)
        True
    """
    text = read_text(path, limit=SIZE_LIMIT).replace("\N{NO-BREAK SPACE}", " ")
    try:
        return _policy(_parse(text, Path(path).suffix.lower()))
    except ValueError as error:
        cause = f"it {error}." if isinstance(error, BeyondLimit) else error
        raise SettingError(checks.printable(f"Cannot load the policy {path}: {cause}")) from error


def save_policy(policy: Policy, path: str | os.PathLike[str]) -> None:
    """Write every setting of a policy to a file that `load_policy` reads.

    Args:
        policy: The policy. A custom `ScaleRule` in it must be a dataclass.
        path: A name that ends in `.toml` or `.json`, which chooses the format. An existing file is replaced.

    Raises:
        SettingError: The name has another ending, or the file cannot be written.

    Example:
        >>> save_policy(Policy("bfloat16", clip_norm=1.0), "policy.json")
        >>> load_policy("policy.json").clip_norm
        1.0
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".toml", ".json"):
        raise SettingError(f"A policy file's name must end in .toml or .json; got {checks.printable(path)}.")
    if not dataclasses.is_dataclass(policy.scale_rule):
        raise SettingError(f"{type(policy.scale_rule).__name__} must be a dataclass to be written to a file.")
    table = {"version": VERSION, **policy_table(policy)}
    write_text(path, _as_toml(table) if suffix == ".toml" else json.dumps(table, indent=2) + "\n")


def _as_toml(table: Mapping[str, Any]) -> str:
    import tomli_w  # Here, so that a checkout trains on a machine that lacks it and has no network.

    return tomli_w.dumps(table)


def policy_table(settings: Policy | ScaleRule) -> dict[str, Any]:
    """Convert a policy or a loss scale rule to plain values.

    Args:
        settings: The policy or the rule.

    Returns:
        Its settings by name. TOML has no null, so None is left out if it is the default, and is `none` if not.
    """
    if not dataclasses.is_dataclass(settings):
        return {"kind": getattr(settings, "kind", type(settings).__name__)}
    table: dict[str, Any] = {"kind": settings.kind} if isinstance(settings, ScaleRule) else {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if field.name in _NEWER and value == field.default:
            continue
        if isinstance(value, ScaleRule):
            table[field.name] = policy_table(value)
        elif value is not None:
            table[field.name] = list(value) if isinstance(value, tuple) else value
        elif field.default is not None:
            table[field.name] = "none"
    return table


def _parse(text: str, suffix: str) -> object:
    """Use the standard parser, after mending what people paste or type.

    A Markdown fence is dropped, and so are comments and trailing commas in JSON. Bare values such as `2**16`,
    `fp16` and `True` are quoted.
    """
    text = re.sub(r"(?m)^```.*", "", text)
    is_json = suffix == ".json" or text.lstrip().startswith("{")
    text = _NOT_JSON.sub(r"\1", text) if is_json else text
    text = _LOOSE_VALUE.sub(lambda m: m["kept"] or f'{m["lead"]}"{m["value"]}"', text)
    if is_json and text.strip():
        return parse_json(text, _without_repeats)
    if _DEEP_KEY.search(_TEXT.sub("", text)):  # tomllib's time grows with the square of a key's dots.
        raise BeyondLimit(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError as error:
        raise BeyondLimit(TOO_DEEP) from error
    except ValueError as error:  # Python converts no integer of thousands of digits.
        raise BeyondLimit(TOO_LONG) from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise SettingError(f"it sets {checks.shown(key)} twice.")
        table[key] = value
    return table


def _tidied(table: Mapping[str, Any]) -> dict[str, Any]:
    pairs = [(re.sub(r"[- ]", "_", key.strip().lower()), value) for key, value in table.items()]
    return {k: v if k in _TEXT_SETTINGS else _value(k, v) for k, v in _without_repeats(pairs).items()}


def _value(key: str, value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if key in _CHOICES:
        return word
    if power := re.fullmatch(_POWER, word):
        try:
            return math.pow(float(power[1]), int(power[2] or power[3]))
        except (OverflowError, ValueError) as error:
            raise SettingError(f"{key} is {word}, which is out of range.") from error
    if len(word) < 100 and re.fullmatch(_NUMBER, word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    return _WORDS.get(word, value)


def _policy(table: object) -> Policy:
    if not isinstance(table, dict):
        raise SettingError("it must hold a table of settings, such as dtype = 'float16'.")
    settings = _tidied(table)
    version = settings.pop("version", VERSION)
    if version != VERSION:
        raise SettingError(f"it has format version {checks.shown(version)}; this ampbridge reads {VERSION}.")
    checks.known_keys("Policy", settings, [field.name for field in dataclasses.fields(Policy)])
    if "dtype" not in settings:
        raise SettingError(f"it lacks dtype, which must be one of {', '.join(FORMATS)}.")
    if isinstance(settings.get("loss_scale"), dict):
        settings["loss_scale"] = _scale_rule(_tidied(settings["loss_scale"]))
    return Policy(**settings)


def _scale_rule(settings: dict[str, Any]) -> ScaleRule:
    if "preset" in settings:
        return presets.by_name(settings.pop("preset"))(**settings)
    rules = plugins().scale_rules
    kind = settings.pop("kind", "static" if "value" in settings else "dynamic")
    rule = rules[checks.choice("The kind of loss_scale", kind, rules)]
    return checks.called(f"loss_scale ({kind})", rule, settings)
