"""Heuristics that tell accumulated rounding error from a bug in runs that are not bit-identical.

The thresholds here come from experience and are not proved. docs/compare.md lists them, with the false alarms
and misses that were measured. Nothing here affects a comparison of two `exact` recordings.
"""
