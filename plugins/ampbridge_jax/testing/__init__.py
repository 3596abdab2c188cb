"""The models that `ampbridge verify` and the conformance tests train."""
