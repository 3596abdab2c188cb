"""Fast paths for large tensors."""
