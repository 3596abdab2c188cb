"""Linear layers whose three products take FP8 operands."""
