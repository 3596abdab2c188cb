"""What the plugin uses of JAX and Flax beyond their public API. tests/plugins/jax/private watches each use."""
