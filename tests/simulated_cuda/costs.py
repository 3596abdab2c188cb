"""What an operator would cost on CUDA, and which operands CUDA would refuse. It follows torch's source."""

import torch

from simulated_cuda.records import note

_FREE = {"empty", "empty_strided", "resize_"}
_READ_ON_HOST = {
    "_local_scalar_dense",
    "nonzero",
    "equal",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_dim",
}
_OVERWRITE = {
    "copy_",
    "fill_",
    "zero_",
    "_foreach_copy_",
    "_foreach_zero_",
    "normal_",
    "uniform_",
    "bernoulli_",
}
_COPIES = ("copy_", "_foreach_copy_")
_HOST_OPERANDS = ("index", "_index", "_ctc_loss", "_pack", "_foreach_addc", "_use_cudnn")
FUSED_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _layout(tensor):
    return tensor.shape, [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1
    ]


def _is_one_launch(name, operands):
    """The conditions of `check_fast_path_restrictions`. Without them a list takes a launch for each tensor."""
    lists = [tensors_in(v) for key, v in operands.items() if isinstance(v, list) and key != "state_steps"]
    lists = [tensors for tensors in lists if tensors]
    types = [{tensor.dtype for tensor in tensors} for tensors in lists]
    if max(map(len, types)) > 1 or (name != "_foreach_copy_" and len(set.union(*types)) > 1):
        return False
    rows = list(zip(*lists, strict=True))
    is_dense = all(torch.ops.aten.is_non_overlapping_and_dense(tensor) for row in rows for tensor in row)
    return is_dense and all(_layout(tensor) == _layout(row[0]) for row in rows for tensor in row)


def check(name, operands, on_host):
    """Raise as CUDA's kernel would. `on_host` has the operands that the caller passed as CPU tensors."""
    if not name.startswith(_COPIES + _HOST_OPERANDS) and any(tensor.ndim for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu!")
    if name.startswith(FUSED_OPTIMIZERS):
        if any(tensor is not operands["lr"] for tensor in on_host):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu!"
            )
        if not _is_one_launch(name, operands):
            raise RuntimeError(f"The tensors of {name} must have same dtype, device, and layout")


def _touched(tensor):
    """An expanded tensor is read once."""
    count = tensor.element_size()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        count *= size if stride or not size else 1
    return count


def _traffic(name, schema, operands, made):
    if (
        operands.get("found_inf") is not None
        and name.startswith(FUSED_OPTIMIZERS)
        and operands["found_inf"] == 1
    ):
        return 0  # Every block returns at once.
    total = sum(map(_touched, made))
    for argument in schema.arguments:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        if argument.name == "grads" and name.startswith(FUSED_OPTIMIZERS):
            is_written = operands.get("grad_scale") is not None
        is_read = not is_written or not (argument.is_out or name in _OVERWRITE)
        total += (is_read + is_written) * sum(map(_touched, tensors_in(operands.get(argument.name))))
    return total


def _account_for_transfers(name, operands, on_host):
    """A list with a CPU tensor in it is copied pair by pair."""
    hosted = set(map(id, on_host))
    for target, source in zip(tensors_in(operands["self"]), tensors_in(operands["src"]), strict=True):
        if id(source) not in hosted and id(target) not in hosted:
            note("launch", name, _touched(target) + _touched(source), tuple({target.dtype, source.dtype}))
        elif id(source) not in hosted or id(target) not in hosted:
            note("upload" if id(source) in hosted and operands.get("non_blocking") else "wait", name)


def account(name, schema, operands, on_host, made):
    """Note what one call costs. `made` has the tensors that it allocated."""
    tensors = tensors_in(list(operands.values()))
    if name in _FREE:
        return
    if name in _COPIES and on_host:
        _account_for_transfers(name, operands, on_host)
        return
    is_masked = name.startswith("index") and any(
        t.dtype == torch.bool for t in tensors_in(operands.get("indices"))
    )
    if name in _READ_ON_HOST or is_masked:
        note("wait", name)
        return
    launches = 1
    if name.startswith("_foreach") and not _is_one_launch(name, operands):
        launches = len(operands["self"])
    elif name == "cat" and len({tensor.dtype for tensor in tensors}) > 1:
        launches = len(operands["tensors"])
    nbytes, dtypes = _traffic(name, schema, operands, made), tuple({t.dtype for t in (*tensors, *made)})
    for _ in range(launches):
        note("launch", name, nbytes // launches, dtypes)
