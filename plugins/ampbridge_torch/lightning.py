"""The precision plugin for Lightning's Trainer and Fabric. It needs the extra `ampbridge[lightning]`."""

from ampbridge_torch.integrations.lightning import AmpPrecision as AmpPrecision
