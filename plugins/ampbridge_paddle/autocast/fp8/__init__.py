"""Emulated FP8: finding a linear layer's product, quantizing its operands, and its two backward products."""
