"""Every use of Paddle's private API. The tests in tests/plugins/paddle/private notice when one changes."""
