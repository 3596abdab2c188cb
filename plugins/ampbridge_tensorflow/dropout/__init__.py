"""Seeded dropout, as docs/spec.md defines it."""
