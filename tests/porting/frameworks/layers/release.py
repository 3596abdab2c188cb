"""Records the cases that were identical across frameworks in the release, which is unpacked in RELEASE:

PYTHONPATH=RELEASE:RELEASE/plugins:tests python -P -m porting.frameworks.layers.release [PREFIX]

With a prefix, such as `keras`, only the cases whose names begin with it are recorded anew.
"""

import gc
import json
import sys
import warnings
from pathlib import Path

from porting.frameworks.layers import keras_cases, paddle_cases
from porting.frameworks.layers.cases import InKeras, InPaddle, Side, sides

FILE = Path(__file__).parents[3] / "data" / "released_layers.json"


def recorded():
    return json.loads(FILE.read_text())


def steps_of(side):
    return [number for step in side.train(side.forward().shape, "float16", "O2") for number in step]


def if_identical(case, wrapper):
    try:
        original, port = map(steps_of, sides(case, wrapper))
    except Exception as error:  # The release could not run it.
        print(case.id, type(error).__name__, file=sys.stderr)
        return None
    return original if original == port else None


def main(prefix=""):
    if Side.seed:
        sys.exit(f"This is not the release. {__doc__}")
    warnings.simplefilter("ignore")
    gc.freeze()
    found = {name: steps for name, steps in recorded().items() if not name.startswith(prefix)}
    for port, wrapper, cases in (("keras", InKeras, keras_cases), ("paddle", InPaddle, paddle_cases)):
        for case in cases.CASES:
            name = f"{port}-{case.id}"
            is_wanted = name.startswith(prefix) and not case.differs and "dropout" not in name.lower()
            if is_wanted and (steps := if_identical(case, wrapper)):
                found[name] = steps
    lines = [f"{json.dumps(name)}: {json.dumps(found[name])}" for name in sorted(found)]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
