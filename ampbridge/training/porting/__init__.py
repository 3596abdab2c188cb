"""Moving weights and checkpoints between equivalent models.

`copying` (weights) and `translating` (checkpoints) find partners with `pairing`, carry the arrays with
`transfer`, and warn with `differences`.
"""
