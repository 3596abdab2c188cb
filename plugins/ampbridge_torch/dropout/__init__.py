"""Dropout under `Policy(seed=...)`. docs/spec.md defines the masks."""
