"""Autocast for JAX: a trace that sees each primitive, and the rules by which it runs them."""
