"""These tests count what a step asks of the device, so they need `pytest -p simulated_cuda`."""

import sys

collect_ignore_glob = [] if "simulated_cuda" in sys.modules else ["test_*.py"]
