"""A run: the step, its state, and its files."""
