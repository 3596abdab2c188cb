"""Where the pins are kept, which names they cover, and how an outcome is compared with its pin."""

import hashlib
import json
from pathlib import Path

HERE = Path(__file__).parent
DATA = HERE / "data"
FROZEN_TUTORIAL = DATA / "tutorial_backend"
FRAMEWORKS = ("torch", "tensorflow", "paddle")

PUBLIC_NAMES = {
    "core": [
        "ampbridge",
        "ampbridge.backend",
        "ampbridge.cli.main",
        "ampbridge.conformance",
        "ampbridge.record:return",
        "ampbridge.copy_weights:return",
        "ampbridge.copy_weights:return:pairs",
        "ampbridge.MixedPrecision.inspect_gradients:return",
        "ampbridge.MixedPrecision.inspect_gradients:return.rows:return",
        "ampbridge.MixedPrecision.observed_by:observer",
    ],
    "frameworks": ["ampbridge_tensorflow.compile", "ampbridge_paddle.Model"],
    "lightning": ["ampbridge_torch.lightning.AmpPrecision"],
}
"""The paths that `public_api.describe` starts from, grouped by what must be installed to import them."""


def pinned(name):
    return json.loads((DATA / f"{name}.json").read_text("utf-8"))


def source_digest(*folders):
    """A checksum of the names and bytes of the Python and TOML files in these folders."""
    digest = hashlib.sha256()
    for folder in folders:
        files = {
            p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.suffix in (".py", ".toml")
        }
        for name in sorted(files):
            digest.update(name.encode() + files[name].read_bytes())
    return digest.hexdigest()


def differences(released, current, where="the outcome"):
    """Where `current` lacks or changes something of `released`. Further keys in a mapping are allowed."""
    if isinstance(released, dict) and isinstance(current, dict):
        missing = [f"{where} lacks {key!r}" for key in released if key not in current]
        pairs = [(f"{where}[{key!r}]", old, current[key]) for key, old in released.items() if key in current]
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        missing, pairs = [], [(f"{where}[{i}]", old, current[i]) for i, old in enumerate(released)]
    else:
        return [] if released == current else [f"{where} was {released!r}, and is now {current!r}"]
    return missing + [line for inner, old, new in pairs for line in differences(old, new, inner)]


def assert_none(problems):
    assert not problems, "This breaks users of the release:\n  " + "\n  ".join(problems)
