"""`pip install` into a conda environment, which is made first if need be. tox.ini uses it for other releases.

    conda_install.py FOLDER "python=3.12 pytorch=2.6.0=cpu_generic*" [pip's arguments]

conda-forge has every Python, and CPU builds of old releases of torch, whose wheels would bring gigabytes of CUDA.
"""

import shutil
import subprocess
import sys
from pathlib import Path

PROGRAMS = ("micromamba", "mamba", "conda")


def create(folder: Path, packages: str) -> None:
    stamp = folder / "packages.txt"
    if stamp.exists() and stamp.read_text() == packages:
        return
    program = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if program is None:
        sys.exit(
            f"This environment takes {packages} from conda-forge, and none of {', '.join(PROGRAMS)} is on the "
            "PATH. Install one, or name the environments to run with ARGS='-e NAME,NAME'."
        )
    if (folder / "conda-meta").exists():
        shutil.rmtree(folder)
    command = [
        program,
        "create",
        "--yes",
        "--prefix",
        str(folder),
        "--override-channels",
        "-c",
        "conda-forge",
    ]
    done = subprocess.run([*command, *packages.split(), "pip"], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(
            f"{done.stdout[-2000:]}{done.stderr}\nCannot install {packages} from conda-forge; see above."
        )
    stamp.write_text(packages)


def main(folder: str, packages: str, *arguments: str) -> int:
    create(Path(folder), packages)
    python = Path(folder, "bin", "python")
    return subprocess.run([python, "-I", "-m", "pip", "install", *arguments], check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
