"""The interface that a plugin implements, and the helpers that plugins share. docs/plugins.md explains it."""

from ampbridge.backend import refusals
from ampbridge.backend.builtin_layers import Description
from ampbridge.backend.classifier import Classifier, LayerRecord, ParameterRecord, WeightPlan, is_norm
from ampbridge.backend.dropout import Draw, Masks, Position, float32_setting
from ampbridge.backend.execution import Record
from ampbridge.backend.helpers import gather_text, map_nested, nested_items, word_set, word_table
from ampbridge.backend.hooks import Framework, Workloads, hookimpl
from ampbridge.backend.host import HostOps
from ampbridge.backend.interface import Backend
from ampbridge.backend.kernels import Kernel, KernelOffer, KernelUpdate
from ampbridge.backend.kit import Kit, NoChanges
from ampbridge.backend.layout import LSTM_GATES, Piece
from ampbridge.backend.loading import cells_loader, check_arrays
from ampbridge.backend.locks import shared_lock
from ampbridge.backend.low_precision import DrawKey, Draws, LowPrecision
from ampbridge.backend.optimizers import Gradients, NativeOptimizer
from ampbridge.backend.probing import Probe, Side
from ampbridge.backend.records import CompiledFunction, Fields, MicroBatch, StepFunction, StepResult
from ampbridge.backend.replicas import Fold, Replicas
from ampbridge.backend.report import Reader, Report
from ampbridge.backend.state import Buffer, Cell, Weight, WeightSettings, bucketed, join_names
from ampbridge.backend.storage import Storage
from ampbridge.backend.workload import Trainer, Workload
from ampbridge.spec.arithmetic import Arithmetic, ExactArithmetic
from ampbridge.spec.casting import ALLOWED, OUT_OF_FP8, Casting, Verdict, nested
from ampbridge.spec.formats import FORMATS, HALF_TYPES
from ampbridge.spec.fp8 import Fp8Ops, Quantizer
from ampbridge.spec.ops import Array, Ops, Shape, Tensor, round_array
from ampbridge.spec.optim import change_of
from ampbridge.spec.philox import IntegerOps, host_words, philox
from ampbridge.spec.rounding import kahan, stochastic
from ampbridge.spec.scale import ScaleRule

__all__ = [
    "ALLOWED",
    "FORMATS",
    "HALF_TYPES",
    "LSTM_GATES",
    "OUT_OF_FP8",
    "Arithmetic",
    "Array",
    "Backend",
    "Buffer",
    "Casting",
    "Cell",
    "Classifier",
    "CompiledFunction",
    "Description",
    "Draw",
    "DrawKey",
    "Draws",
    "ExactArithmetic",
    "Fields",
    "Fold",
    "Fp8Ops",
    "Framework",
    "Gradients",
    "HostOps",
    "IntegerOps",
    "Kernel",
    "KernelOffer",
    "KernelUpdate",
    "Kit",
    "LayerRecord",
    "LowPrecision",
    "Masks",
    "MicroBatch",
    "NativeOptimizer",
    "NoChanges",
    "Ops",
    "ParameterRecord",
    "Piece",
    "Position",
    "Probe",
    "Quantizer",
    "Reader",
    "Record",
    "Replicas",
    "Report",
    "ScaleRule",
    "Shape",
    "Side",
    "StepFunction",
    "StepResult",
    "Storage",
    "Tensor",
    "Trainer",
    "Verdict",
    "Weight",
    "WeightPlan",
    "WeightSettings",
    "Workload",
    "Workloads",
    "bucketed",
    "cells_loader",
    "change_of",
    "check_arrays",
    "float32_setting",
    "gather_text",
    "hookimpl",
    "host_words",
    "is_norm",
    "join_names",
    "kahan",
    "map_nested",
    "nested",
    "nested_items",
    "philox",
    "refusals",
    "round_array",
    "shared_lock",
    "stochastic",
    "word_set",
    "word_table",
]
