"""Time JAX's jitted step beside the same model cast by hand: a Flax transformer, or a plain MLP."""

import argparse
import statistics
import sys

import jax_plain
from jax_harness import HALVES, LEVELS, Trainer, compared

SIZES = {"small": (4, (4, 16, 64)), "large": (4, (16, 512, 1536))}
"""Layers, and the shape of a batch. They are those of torch's benchmark."""


def contenders(size: str, dtype: str, *, plain: bool) -> tuple[dict[str, Trainer], Trainer]:
    if plain:
        ours = {
            f"plain MLP, {dtype} {level}": jax_plain.functional(*SIZES[size], dtype, level)
            for level in LEVELS
        }
        return ours, jax_plain.by_hand(*SIZES[size], dtype)
    import bench_jax
    from jax_models import Model, Transformer

    return bench_jax.contenders("transformer", Model(Transformer, *SIZES[size]), dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("dtype", choices=HALVES)
    parser.add_argument("--plain", action="store_true", help="use neither Flax nor optax")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--ready", help="print this before timing, and wait for the input to be closed")
    options = parser.parse_args()
    ours, theirs = contenders(options.size, options.dtype, plain=options.plain)
    if options.ready:
        print(options.ready, flush=True)
        sys.stdin.read()
    print(f"{'':48}{'ampbridge':>11}{'by hand':>11}{'':4}{'ratio':>7}")
    for row in compared(ours, theirs, options.rounds, steps=4):
        medians = "".join(f"{statistics.median(side):11.2f}" for side in (row.ours, row.theirs))
        print(f"{row.what:48}{medians} {row.unit:3}{row.ratio:7.2f}")


if __name__ == "__main__":
    main()
