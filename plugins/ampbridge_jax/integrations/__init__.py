"""What autocast knows of the layers of Flax NNX, Flax Linen and Equinox. Each is imported only if it is in use."""
