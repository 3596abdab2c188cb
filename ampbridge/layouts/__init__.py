"""Matching the tensors of two equivalent models, whatever their frameworks.

`pairing` decides which tensor is which, by the user's `mapping` and by `names`. Its result is in `pairs`, whose
pieces `views` can split, transpose and reshape. `transfer` carries arrays along a pairing, `differences` warns of
settings that differ, and `translating` applies all that to a checkpoint. `foreign` describes another program's file.
"""
