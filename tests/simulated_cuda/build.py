"""Compiling device.cpp for the installed torch. It takes some seconds, once for each environment."""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")


def library():
    """The path of the shared library. It must not import torch, which would then miss the device."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + importlib.metadata.version("torch").encode()).hexdigest()
    path = Path(sys.prefix, "var", f"simulated_cuda_{digest[:16]}.so")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            compiler = [os.environ.get("CXX", "g++"), "-std=c++20", "-shared", "-fPIC", "-w"]
            search = []
            for top in (
                torch,
                sys.prefix,
            ):  # conda keeps torch's headers, and a newer libstdc++, in the second.
                search += [f"-I{top}/include", f"-L{top}/lib", f"-Wl,-rpath,{top}/lib"]
            link = ["-Wl,--no-as-needed", "-lc10", "-ltorch_cpu"]
            subprocess.run([*compiler, SOURCE, *search, *link, "-o", draft], check=True)
            draft.replace(path)
    return path
