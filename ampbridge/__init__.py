"""Mixed-precision training that means the same thing in PyTorch, TensorFlow and Paddle."""

from ampbridge import optim, presets
from ampbridge.backend.report import Report
from ampbridge.diagnosis.result import Diagnosis
from ampbridge.files.policy_file import load_policy, save_policy
from ampbridge.mixed_precision import MixedPrecision
from ampbridge.porting.check import check_port
from ampbridge.porting.copying import copy_weights
from ampbridge.porting.recorder import record
from ampbridge.porting.result import PortCheck
from ampbridge.spec.errors import (
    AmpError,
    AmpWarning,
    CheckpointError,
    PluginError,
    SettingError,
    TrainingAborted,
)
from ampbridge.spec.policy import Policy
from ampbridge.spec.scale import DynamicScale, ScaleRule, StaticScale
from ampbridge.training.logger import Logger

__version__ = "0.1.0"

__all__ = [
    "AmpError",
    "AmpWarning",
    "CheckpointError",
    "Diagnosis",
    "DynamicScale",
    "Logger",
    "MixedPrecision",
    "PluginError",
    "Policy",
    "PortCheck",
    "Report",
    "ScaleRule",
    "SettingError",
    "StaticScale",
    "TrainingAborted",
    "check_port",
    "copy_weights",
    "load_policy",
    "optim",
    "presets",
    "record",
    "save_policy",
]
