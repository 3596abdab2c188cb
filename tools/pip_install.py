"""`pip install`, except that a machine without a GPU gets torch's CPU build instead of gigabytes of CUDA.

With `--cpu` every machine does.
"""

import shutil
import subprocess
import sys

CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def pip_install(*arguments: str, silent: bool = False) -> int:
    command = [sys.executable, "-m", "pip", "install", *arguments]
    return subprocess.run(command, capture_output=silent, check=False).returncode


def has_gpu() -> bool:
    tool = shutil.which("nvidia-smi")
    return tool is not None and subprocess.run([tool, "-L"], capture_output=True, check=False).returncode == 0


def main(arguments: list[str]) -> int:
    wants_cpu = "--cpu" in arguments or not has_gpu()
    arguments = [argument for argument in arguments if argument != "--cpu"]
    pin = next((argument for argument in arguments if argument.startswith("torch==")), None)
    # Only on Linux is the default wheel a CUDA build. Where pip can see the CPU one, it prefers it.
    cuda_is_default = pin is not None and sys.platform == "linux" and wants_cpu
    if cuda_is_default and pip_install("--dry-run", "--no-deps", f"{pin}+cpu", silent=True) != 0:
        status = pip_install("--no-deps", "--index-url", CPU_INDEX, f"{pin}+cpu")
        if status != 0:
            return status
    return pip_install(*arguments)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
