"""Loss logs from any trainer: `tables` parses a file, `columns` finds its curve, and `compare` compares two."""
