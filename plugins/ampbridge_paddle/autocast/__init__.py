"""Autocast: which operators are computed in half precision, and how they are intercepted and rounded."""
