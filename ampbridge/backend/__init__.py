"""The interface that a plugin implements. docs/plugins.md walks through it."""

from ampbridge.backend.builtin_layers import Description
from ampbridge.backend.hooks import Framework, Workloads, hookimpl
from ampbridge.backend.interface import (
    Backend,
    Buffer,
    Cell,
    Fields,
    Gradients,
    Kernel,
    KernelUpdate,
    NativeOptimizer,
    StepFunction,
    Weight,
    join_names,
)
from ampbridge.backend.kit import Kit
from ampbridge.backend.layout import Piece
from ampbridge.backend.loading import cells_loader, check_arrays
from ampbridge.backend.replicas import Fold, Replicas
from ampbridge.backend.report import Reader, Report
from ampbridge.backend.workload import Trainer, Workload
from ampbridge.spec.arithmetic import Arithmetic, ExactArithmetic
from ampbridge.spec.casting import Casting, Verdict
from ampbridge.spec.ops import Array, Ops, Shape, Tensor, round_array
from ampbridge.spec.scale import ScaleRule

__all__ = [
    "Arithmetic",
    "Array",
    "Backend",
    "Buffer",
    "Casting",
    "Cell",
    "Description",
    "ExactArithmetic",
    "Fields",
    "Fold",
    "Framework",
    "Gradients",
    "Kernel",
    "KernelUpdate",
    "Kit",
    "NativeOptimizer",
    "Ops",
    "Piece",
    "Reader",
    "Replicas",
    "Report",
    "ScaleRule",
    "Shape",
    "StepFunction",
    "Tensor",
    "Trainer",
    "Verdict",
    "Weight",
    "Workload",
    "Workloads",
    "cells_loader",
    "check_arrays",
    "hookimpl",
    "join_names",
    "round_array",
]
