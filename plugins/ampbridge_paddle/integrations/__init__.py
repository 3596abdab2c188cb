"""Adapters that let Paddle's own trainers run on `MixedPrecision.step`."""
