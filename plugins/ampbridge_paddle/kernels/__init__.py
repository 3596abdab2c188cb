"""Fast paths for large eager tensors on a CPU."""
