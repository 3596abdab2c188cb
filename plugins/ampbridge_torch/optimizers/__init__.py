"""torch's own optimizers and learning rate schedulers."""
