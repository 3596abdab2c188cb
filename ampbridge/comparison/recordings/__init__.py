"""The file that `ampbridge.record` writes: its format, its tensor fingerprints, and how to read it."""
