"""Every use of PyTorch's private API. The tests in tests/plugins/torch/private notice when one changes."""
