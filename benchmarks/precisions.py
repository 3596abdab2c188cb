"""Fine-tune MiniLM once under each precision, and print the table of docs/precision.md. It needs transformers.

The task is to tell runs of 12 words of Newton's Opticks from the same runs with their words shuffled.
"""

import argparse
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ampbridge import MixedPrecision, Policy, optim

NAME = "sentence-transformers/all-MiniLM-L6-v2"
_ALONE: dict[str, Any] = {"level": "O2", "master_weights": False}
SETTINGS = {
    "float32": (Policy("float32"), "float32"),
    "bfloat16": (Policy("bfloat16"), "float32"),
    "float16": (Policy("float16", loss_scale=1024), "float32"),
    "nearest": (Policy("bfloat16", **_ALONE), "float32"),
    "kahan": (Policy("bfloat16", rounding="kahan", **_ALONE), "bfloat16"),
    "stochastic": (Policy("bfloat16", rounding="stochastic", **_ALONE), "bfloat16"),
    **{recipe: (Policy("bfloat16", fp8=recipe), "float32") for recipe in ("tensorwise", "rowwise", "mx")},
}


def batches(words: list[str], count: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    tokenizer, found = AutoTokenizer.from_pretrained(NAME), []
    for _ in range(count):
        runs = [words[start : start + 12] for start in rng.integers(0, len(words) - 12, 16)]
        texts = [" ".join(rng.permutation(run) if place % 2 else run) for place, run in enumerate(runs)]
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        found.append({**inputs, "labels": torch.arange(16) % 2})
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=list(SETTINGS), help=", ".join(SETTINGS))
    parser.add_argument("--steps", type=int, default=100)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    words = files("ampbridge.equivalence").joinpath("data/opticks.txt").read_text("utf-8").split()
    cut = len(words) * 4 // 5
    training, held_out = batches(words[:cut], options.steps, rng), batches(words[cut:], 16, rng)
    print("setting      held-out loss")
    for name in options.settings:
        torch.manual_seed(0)
        policy, moments = SETTINGS[name]
        model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).eval()  # No dropout.
        amp = MixedPrecision(model, optim.AdamW(2e-5, moments=moments), policy)
        for batch in training:
            amp.step(model, **batch)
        amp.export()
        with torch.no_grad():
            print(f"{name:12} {np.mean([float(model(**batch).loss) for batch in held_out]):.3f}", flush=True)


if __name__ == "__main__":
    main()
