"""Adapters for trainers. Each needs its trainer installed, so none is imported here."""
