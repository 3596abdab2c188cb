"""Autocast: intercepting TensorFlow's operations and casting them. Start reading at `context.py`."""
