"""The path by which models that version 0.1.0 pickled name their `forward` wrapper."""

from ampbridge_torch.autocast.layers import Forward as Forward
