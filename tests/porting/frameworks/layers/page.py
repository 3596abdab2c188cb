"""Writes docs/layers.md from the cases: `PYTHONPATH=tests python -m porting.frameworks.layers.page`."""

from pathlib import Path

from porting.frameworks.layers import jax_cases, keras_cases, paddle_cases

PAGE = Path(__file__).parents[4] / "docs" / "layers.md"
PORTS = {
    "Keras": keras_cases.CASES,
    "Paddle": paddle_cases.CASES,
    "Flax NNX": jax_cases.NNX,
    "Equinox": jax_cases.EQUINOX,
}
INTRODUCTION = """\
# Built-in layers across frameworks

Under [`exact` arithmetic](spec.md#exact-arithmetic), the layers, activations and losses below give the same bits in
Keras, Paddle and JAX as in torch. [A test](../tests/porting/frameworks/layers) builds each one beside torch's, in one
or more settings, and copies the weights across. It then requires that:

- their float64 outputs agree to 1e-11 of the largest one, which a float32 constant inside a layer would break;
- three training steps give the same losses, gradient norms and weights, bit for bit. They run eagerly in float16 at
  O2 and in bfloat16 at O1, and the port also runs as a graph in float16 at O1.

Flax Linen's layers with weights are tested in the same way. Dropout is on, with [a seed](spec.md#dropout).
`make test` runs a part of this, and `make test-full` the whole.
This page is generated from the cases, by `PYTHONPATH=tests python -m porting.frameworks.layers.page`.

## What agrees

A star means that [a difference](#differences) or [a note](#notes) applies. A blank means that no counterpart is tested.
"""
DIFFERENCES = """\
## Differences

Here the frameworks define different functions, and ampbridge leaves each as it is. The test checks that they differ.
"""
NOTES = """\
## Notes

These agree in the way that is described.
"""


def table(header, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, *rows)).replace(
        "\n", "\n" + "|---" * len(header) + "|\n", 1
    )


def listed(names):
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def counterparts(cases):
    agreeing = listed(case.port_name for case in cases if not case.differs) or "Differs" * bool(cases)
    return agreeing + " \\*" * any(case.note for case in cases)


def noted(differs):
    """One row for each note, with all the layers that it is about."""
    rows = {}
    for framework, cases in PORTS.items():
        said = {(case.torch_name, case.note) for case in cases if case.differs and not differs}
        for case in cases:
            if case.note and case.differs == differs and (case.torch_name, case.note) not in said:
                rows.setdefault((framework, case.note), []).append(case.torch_name)
    return sorted(
        ((listed(names), framework, note) for (framework, note), names in rows.items()),
        key=lambda row: row[0].lower(),
    )


def text():
    names = sorted({case.torch_name for cases in PORTS.values() for case in cases}, key=str.lower)
    rows = [
        (f"`{name}`", *(counterparts([c for c in cases if c.torch_name == name]) for cases in PORTS.values()))
        for name in names
    ]
    return "\n".join(
        [
            INTRODUCTION,
            table(("`torch.nn`", *PORTS), rows),
            DIFFERENCES,
            table(("`torch.nn`", "Port", "The difference, and how to make them agree"), noted(differs=True)),
            NOTES,
            table(("`torch.nn`", "Port", "Note"), noted(differs=False)),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(text())
