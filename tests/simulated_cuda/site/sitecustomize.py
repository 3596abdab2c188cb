"""With this folder on PYTHONPATH every Python process has the simulated device, as if the machine had a GPU.

As with a real one, an empty CUDA_VISIBLE_DEVICES hides it.
"""

import os
import sys
from pathlib import Path

if os.environ.get("CUDA_VISIBLE_DEVICES") != "":
    sys.path.append(str(Path(__file__).parents[2]))
    import simulated_cuda  # noqa: F401
