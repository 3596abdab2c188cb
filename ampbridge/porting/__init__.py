"""The tools for porting a model to another framework: `copy_weights` and `record`."""
