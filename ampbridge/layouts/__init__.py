"""Matching the tensors of two equivalent models, whatever their frameworks.

`pairing` decides which tensor is which, `transfer` carries arrays along a pairing, `differences` warns of
settings that differ, and `translating` applies all three to a checkpoint.
"""
