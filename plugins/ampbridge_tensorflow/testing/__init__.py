"""Models for `ampbridge verify` and for the conformance tests."""
