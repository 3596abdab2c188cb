"""The stock layers of Flax NNX, Flax Linen and Equinox in the common layout."""
