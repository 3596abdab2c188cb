"""Time ampbridge beside each framework's own recipe. docs/performance.md has the method.

A module bench_BACKEND has `PARTS`, from a part's name to a function that yields rows. Each part runs in a
process of its own, so that none inherits another's memory or thread pools.
"""

import argparse
import dataclasses
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ampbridge.backend.discovery import is_installed, plugins
from ampbridge.cli import terminal

PARTS = ("update", "step", "rounding", "fp8", "host", "memory", "scaling")


def measure(backend: str, part: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.json"
        command = [sys.executable, __file__, "--child", str(path), "--backend", backend, "--part", part]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(f"The {part} benchmark of {backend} failed:\n{done.stderr[-3000:]}")
        return [{"backend": backend, **row} for row in json.loads(path.read_text())]


def summary(values: list[float], unit: str) -> str:
    low, middle, high = np.percentile(values, [25, 50, 75])
    return f"{middle:.4g}{f' ±{(high - low) / 2 / middle:.0%}' if len(values) > 1 else ''} {unit}"


def main() -> None:
    bundled = [name for name in plugins().frameworks if Path(__file__).with_name(f"bench_{name}.py").exists()]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", nargs="+", choices=bundled, help="default: all that are installed")
    parser.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--json", metavar="FILE", help="also write every timing")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        offered = importlib.import_module(f"bench_{options.backend[0]}").PARTS
        if unknown := offered.keys() - PARTS:
            raise SystemExit(f"PARTS in run.py lacks {', '.join(sorted(unknown))}, which would never be run.")
        part = offered.get(options.part[0], list)
        Path(options.child).write_text(json.dumps([dataclasses.asdict(row) for row in part()]))
        return

    terminal.require_writable(options.json)
    rows = []
    for backend in options.backend or [name for name in bundled if is_installed(plugins().frameworks[name])]:
        for name in options.part:
            print(f"Timing {backend}: {name}", file=sys.stderr)
            rows += measure(backend, name)
    figures = ("ours", "theirs", "ratio", "target")
    table = terminal.table("backend", "what", "beside", *figures, "", right=figures)
    for row in rows:
        target = row["target"]
        times = [summary(row[side], row["unit"]) for side in ("ours", "theirs")]
        verdict = (
            ("", "") if target is None else (f"{target:.3g}", "met" if row["ratio"] <= target else "MISSED")
        )
        table.add_row(row["backend"], row["what"], row["beside"], *times, f"{row['ratio']:.2f}", *verdict)
    terminal.console().print(table)
    terminal.say("Medians ± half the interquartile range. A ratio is ours over theirs: lower is better.")
    if options.json:
        terminal.write_json(options.json, {"version": 1, "rows": rows})


if __name__ == "__main__":
    main()
