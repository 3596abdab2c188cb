"""The specification: settings and pure transitions, with no framework and no I/O."""
