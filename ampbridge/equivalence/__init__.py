"""The equivalence suite: the same work on every backend and mode, compared step by step."""
