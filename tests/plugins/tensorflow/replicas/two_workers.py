"""`two_workers.py PORT PORT COMMAND...` runs the command twice, each with its TF_CONFIG."""

import json
import os
import subprocess
import sys

cluster = {"worker": [f"127.0.0.1:{port}" for port in sys.argv[1:3]]}
configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
workers = [subprocess.Popen(sys.argv[3:], env={**os.environ, "TF_CONFIG": config}) for config in configs]
sys.exit(max(abs(worker.wait()) for worker in workers))
