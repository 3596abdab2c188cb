"""The bit-for-bit comparison of two runs. Start reading at `comparator.Comparator`."""
