"""Casting inside `amp.autocast()`: which operation runs in which precision."""
