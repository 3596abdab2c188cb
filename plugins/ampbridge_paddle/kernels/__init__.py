"""Fast paths for the update and for rounding."""
