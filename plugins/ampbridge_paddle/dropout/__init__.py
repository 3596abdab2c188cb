"""Seeded dropout: Paddle's stock dropout, with the masks that docs/spec.md defines."""
