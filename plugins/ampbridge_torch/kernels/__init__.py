"""Fast paths for the update, gradient accumulation and the gradient norm."""
