"""Reading and writing files: checkpoints, policy files, atomic replacement, and text."""
