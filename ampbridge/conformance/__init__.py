"""Tests that every backend must pass, in every mode. Run them with:

pytest --pyargs ampbridge.conformance --ampbridge-backend NAME
"""
