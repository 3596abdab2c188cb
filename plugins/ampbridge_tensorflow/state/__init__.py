"""Variables as the core's cells: eagerly, in a v1 session, and under a distribution strategy."""
