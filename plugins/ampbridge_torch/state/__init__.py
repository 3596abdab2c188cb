"""The tensors that outlive a step."""
