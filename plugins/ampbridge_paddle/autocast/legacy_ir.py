"""Autocast in the legacy IR, whose operators are translated into the calls that dygraph and PIR make.

In the legacy IR the caller creates the output variables, and passes them with named inputs and attributes.
"""

import functools
from typing import Any

from ampbridge.backend import Tensor, word_table
from ampbridge_paddle.autocast import exact_windows, operations, writes
from ampbridge_paddle.autocast.arguments import Function, Keywords
from ampbridge_paddle.autocast.context import AutocastContext
from ampbridge_paddle.autocast.fp8 import linear
from ampbridge_paddle.helpers import listed
from ampbridge_paddle.private import ir
from ampbridge_paddle.private import primitives as p

_SIGNATURES = {
    "softmax": ("X axis", "Out"),
    "log_softmax": ("X axis", "Out"),
    "cast": ("X out_dtype", "Out"),
    "scale": ("X scale bias bias_after_scale", "Out"),
    "embedding": ("Ids W padding_idx is_sparse", "Out"),
    "rnn": ("Input PreState WeightList SequenceLength", "Out DropoutState State"),
    "cross_entropy_with_softmax": (
        "Logits Label soft_label use_softmax numeric_stable_mode ignore_index axis",
        "Softmax Loss",
    ),
    "batch_norm": (
        "X Mean Variance Scale Bias is_test momentum epsilon data_layout use_global_stats trainable_statistics",
        "Y MeanOut VarianceOut",
    ),
}
"""For operators whose arguments autocast reads: the inputs and attributes, then the outputs, in PIR's order."""
_WINDOWS = (
    "strides paddings ceil_mode exclusive data_format pooling_type global_pooling adaptive padding_algorithm"
)
_RESIZE = (
    "X OutSize SizeTensor Scale data_layout out_d out_h out_w scale interp_method align_corners align_mode"
)
_EXACT_SIGNATURES = {
    **_SIGNATURES,
    **dict.fromkeys(("leaky_relu", "elu", "celu"), ("X alpha", "Out")),
    **dict.fromkeys(("group_norm", "instance_norm"), ("X Scale Bias epsilon", "Y")),
    **dict.fromkeys(("pool2d", "pool3d"), (f"X ksize {_WINDOWS}", "Out")),
    **dict.fromkeys(exact_windows.RESIZING, (_RESIZE, "Out")),
    "lp_pool2d": (f"x kernel_size {_WINDOWS} norm_type", "out"),
    "layer_norm": ("X Scale Bias epsilon begin_norm_axis", "Y"),
    "selu": ("X scale alpha", "Out"),
    "hardsigmoid": ("X slope offset", "Out"),
    "hardtanh": ("X t_min t_max", "Out"),
    "hardshrink": ("X threshold", "Out"),
    "softshrink": ("X lambda", "Out"),
    "softplus": ("X beta threshold", "Out"),
    "thresholded_relu": ("X threshold value", "Out"),
    "rrelu": ("X lower upper is_test", "Out"),
    "huber_loss": ("X Y delta", "Out"),
    "label_smooth": ("X PriorDist epsilon", "Out"),
    "p_norm": ("X porder axis epsilon keepdim asvector", "Out"),
    "clip": ("X min max", "Out"),
    "pow": ("X factor", "Out"),
}
"""With those that `exact` mends."""
_DEFAULTS: Keywords = {"axis": -1, "use_softmax": True, "scale": 1.0, "bias": 0.0, "bias_after_scale": True}
_DEFAULTS |= {"padding_algorithm": "EXPLICIT", "data_format": "NCHW", "data_layout": "NCHW"}
_PRODUCT_SETTINGS = word_table(
    transpose_x="trans_x transpose_X", transpose_y="trans_y transpose_Y", alpha="alpha Alpha", beta="Beta"
)
"""The attributes of products that FP8 reads, with their names in PIR."""
_RESULTS = ["Out", "Output", "Y"]
_IN_PLACE = {"MeanOut": "Mean", "VarianceOut": "Variance"}


def append_op(context: AutocastContext, original: Function, block: Any, *args: Any, **call: Any) -> Any:
    """Stand in for `Block.append_op` inside an autocast block."""
    kind, inputs, outputs = call.get("type", ""), call.get("inputs") or {}, call.get("outputs") or {}
    attrs = call.get("attrs") or {}
    name = operations.LEGACY_NAMES.get(kind, kind)
    if args or not inputs or "sub_block" in attrs or name in operations.INSPECTING:
        return original(block, *args, **call)
    if name == "rnn":  # The layer keeps this scratch variable in the program that it was built in.
        outputs = {**outputs, "DropoutState": ir.new_variable("uint8")}
    inputs, outputs = dict(inputs), p.map_tensors(p.local, dict(outputs))
    read, written = p.floating_tensors(inputs), p.floating_tensors(outputs)
    # An operator that writes to a variable which has a value already must keep that variable's type.
    kept = [t for t in written if t.persistable or t.op is not None or any(t is r for r in read)]
    if kept and name not in ("batch_norm", "rnn"):
        convert = (
            functools.partial(writes.as_written, context) if context.models.is_parameter(kept[0]) else _like
        )
        inputs = p.map_floating(lambda t: convert(t, kept[0]), p.map_tensors(p.local, inputs))
        for target in kept:
            context.origins.before_write(target)
            context.origins.same(target, None)
        return ir.append_op(kind, inputs, outputs, attrs)
    if "ScaleTensor" in inputs or (name == "clip" and len(inputs) > 1):
        name += "_by_tensor"
    return _dispatch(context, name, kind, inputs, outputs, attrs)


def _like(value: Tensor, target: Tensor) -> Tensor:
    return p.cast(value, p.dtype_of(target))


def _dispatch(
    context: AutocastContext, name: str, kind: str, inputs: Keywords, outputs: Keywords, attrs: Keywords
) -> Any:
    """Call the operator `kind` through autocast, which knows it as `name`, and bind its results to `outputs`."""
    signatures = _EXACT_SIGNATURES if context.casting.exact else _SIGNATURES
    if name in signatures:
        takes, gives = (text.split() for text in signatures[name])
    else:
        takes, gives = list(inputs), [slot for slot in _RESULTS if slot in outputs][:1]
    named: Keywords = {}
    if context.casting.fp8 is not None and name in linear.NAMES:
        name = "matmul_with_flatten" if kind == "mul" else name
        takes.sort(key=lambda slot: (slot != "Input", slot != "X"))
        named = {_PRODUCT_SETTINGS[key]: value for key, value in attrs.items() if key in _PRODUCT_SETTINGS}
    # Where autocast may round the result, the operator writes to a variable of its own.
    indirect = name in signatures or name in operations.KINDS
    is_bound = False

    def unwrapped(value: Any) -> Any:
        return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value

    def operator(*values: Any, **_: Any) -> Any:
        given = dict(zip(takes, values, strict=True))
        made = dict(outputs)
        if is_bound:  # It is being run again, for a write to a weight.
            made = p.map_tensors(lambda t: ir.new_variable(p.dtype_of(t)), made)
        types = {p.dtype_of(t) for t in p.floating_tensors(values)}
        if indirect:
            for slot in set(gives) - {"DropoutState"}:
                fresh = p.map_tensors(lambda t: ir.new_variable(p.dtype_of(t)), outputs[slot])
                made[slot] = given[_IN_PLACE[slot]] if slot in _IN_PLACE else fresh
        if len(types) == 1 and name != "cast" and "dtype" not in attrs:
            for variable in p.floating_tensors(made):
                ir.set_dtype(variable, next(iter(types)))
        settings = {key: given.get(key, value) for key, value in attrs.items()}
        if name == "cast":
            settings["in_dtype"] = given["X"].dtype
        ir.append_op(kind, {slot: given.get(slot, value) for slot, value in inputs.items()}, made, settings)
        results = tuple(made[slot] if slot == "State" else unwrapped(made[slot]) for slot in gives)
        return results[0] if len(results) == 1 else results

    known = {**_DEFAULTS, **attrs, **{slot: unwrapped(value) for slot, value in inputs.items()}}
    result = context.call(name, operator, tuple(known.get(slot) for slot in takes), named)
    is_bound = True
    for slot, values in zip(gives, [result] if len(gives) == 1 else result, strict=True):
        if slot not in _IN_PLACE:
            for target, value in zip(listed(outputs[slot]), listed(values), strict=True):
                _bind(context, target, value)
    return next(t.op for values in outputs.values() for t in listed(values) if t.op is not None)


def _bind(context: AutocastContext, target: Tensor, value: Tensor) -> None:
    if value is not target:
        ir.set_dtype(target, p.dtype_of(value))
        ir.append_op("assign", {"X": value}, {"Out": target}, {})
        context.tags.tag(target, context.tags.of(value))
        context.origins.same(target, value)
