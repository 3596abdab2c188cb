"""transformers' Trainer under a policy. It needs the extra `ampbridge[huggingface]`."""

from ampbridge_torch.integrations.huggingface.trainer import Trainer as Trainer
from ampbridge_torch.integrations.huggingface.trainer import TrainerMixin as TrainerMixin
