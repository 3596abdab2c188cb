"""DistributedDataParallel and FSDP2.

Both reduce during the backward pass, and keep that overlap here: a hook swaps each gradient, as soon as it
is complete, for the tensor that the core wants reduced.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ampbridge import AmpError, Policy, SettingError
from ampbridge.backend import Array, Cell, Fold, Replicas, Shape, Tensor, Weight
from ampbridge_torch import private
from ampbridge_torch.models import Models
from ampbridge_torch.region import Region, open_regions, suspended
from ampbridge_torch.shards import is_sharded, shard_of, sharded_like
from ampbridge_torch.tensors import TensorCell, to_numpy


def engines_of(models: Sequence[Any]) -> list[Any]:
    """The wrappers that reduce these models' gradients, even if the user passed the module inside one."""
    if not dist.is_available() or not dist.is_initialized():
        return []
    modules = {module: None for model in models for module in model.modules()}
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and any(isinstance(m, fsdp.FullyShardedDataParallel) for m in modules):
        raise SettingError("The first FSDP flattens weights out of reach. Use FSDP2: fully_shard(model).")
    found = [
        m
        for m in modules
        if isinstance(m, DistributedDataParallel) or (fsdp and isinstance(m, fsdp.FSDPModule))
    ]
    wrappers = (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel))
    return found or [w for w in wrappers if private.unwrap_compiled(getattr(w, "module", w)) in modules]


def replicas_of(
    engines: list[Any], models: Models, policy: Policy, rounded: dict[Any, None]
) -> "TorchReplicas | None":
    if not engines:
        return None
    if all(isinstance(engine, DistributedDataParallel) for engine in engines):
        return DdpReplicas(engines, models, policy)
    return FsdpReplicas(engines, models, policy, rounded)


class TorchReplicas(Replicas):
    overlaps = True

    def __init__(self, engines: list[Any], models: Models, policy: Policy, group: Any) -> None:
        self._engines, self._models, self._policy, self._group = engines, models, policy, group
        self.count, self._rank = dist.get_world_size(group), dist.get_rank(group)
        self.is_first = self._rank == 0
        self._parameters = {w: p for w, p in models.parameters.items() if w.trainable}
        self._handles: list[Any] = []
        self._fold: Fold | None = None
        self._seen: dict[Weight, Tensor] | None = None
        """During our backward pass: the weights that have had a gradient, and those kept local."""

    def _require_all(self, covered: set[Any], engine: str) -> None:
        for weight, parameter in self._parameters.items():
            if parameter not in covered:
                raise SettingError(f"The weight {weight.name!r} is outside {engine}. Wrap every model whole.")

    def install(self) -> None:
        raise NotImplementedError

    def restore(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _watch(self, weight: Weight, parameter: torch.Tensor) -> None:
        hook = functools.partial(self._on_gradient, weight)
        self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def _on_gradient(self, weight: Weight, parameter: torch.Tensor) -> None:
        seen = self._seen
        if seen is None or parameter.grad is None:
            return
        with suspended(parameter.device.type), torch.no_grad():
            if self._fold is None:
                seen[weight] = parameter.grad if weight not in seen else seen[weight] + parameter.grad
                self._kept_local(parameter)
            elif weight in seen:
                raise AmpError(
                    f"{weight.name!r} got two gradients in one pass. Checkpoint with use_reentrant=False."
                )
            else:
                seen[weight] = None
                parameter.grad = self._fold(weight, self._real(weight, parameter.grad)).to(
                    parameter.grad.dtype
                )

    def _kept_local(self, parameter: torch.Tensor) -> None:
        """Called once a gradient that is not to be reduced has been taken."""

    def _real(self, weight: Weight, gradient: Tensor) -> Tensor | None:
        return gradient

    @contextlib.contextmanager
    def backward(self, fold: Fold | None) -> Iterator[None]:
        self._fold, self._seen = fold, {}
        try:
            yield
        finally:
            self._fold = self._seen = None

    def differentiate(self, scaled: Tensor, retain: bool) -> None:
        raise NotImplementedError

    def gradients(self) -> list[Tensor | None]:
        """After `differentiate`."""
        raise NotImplementedError

    def _mean(self, tensor: Tensor) -> Tensor:
        share = tensor / self.count  # first, as the engines do, so that a half sum cannot overflow
        dist.all_reduce(share, group=self._group)
        return share

    def mean(self, vector: Tensor, when: Tensor | None) -> Tensor:
        return self._mean(vector)

    def mean_gradients(self, gradients: Mapping[Weight, Tensor], when: Tensor | None) -> dict[Weight, Tensor]:
        wire = getattr(torch, self._policy.dtype) if self._policy.reduce_in_half else torch.float32
        means = {w: self._mean(g.to(wire).contiguous()).float() for w, g in gradients.items()}
        return {w: shard_of(sharded_like(self._parameters[w], mean)) for w, mean in means.items()}

    def own_cell(self, name: str, shape: Shape, dtype: str) -> Cell:
        return TensorCell(torch.zeros(shape, dtype=getattr(torch, dtype), device=self._models.device))

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        dist.all_gather(parts, tensor, group=self._group)
        return parts

    def collect(self, cell: Cell) -> list[Array]:
        return [to_numpy(part) for part in self._gather(cell.read())]

    def distribute(self, cell: Cell, values: Sequence[Array]) -> None:
        cell.load(values[self._rank])

    def share_text(self, text: str) -> list[str]:
        data, device = text.encode(), self._models.device
        sizes = [int(size) for size in self._gather(torch.tensor([len(data)], device=device))]
        padded = torch.frombuffer(bytearray(data.ljust(max(sizes) + 1)), dtype=torch.uint8).to(device)
        return [
            to_numpy(part)[:size].tobytes().decode()
            for part, size in zip(self._gather(padded), sizes, strict=True)
        ]


class DdpReplicas(TorchReplicas):
    def __init__(self, engines: list[Any], models: Models, policy: Policy) -> None:
        super().__init__(engines, models, policy, engines[0].process_group)
        self._require_all({p for ddp in engines for p in ddp.parameters()}, "DistributedDataParallel")
        if any(ddp.static_graph for ddp in engines):
            raise SettingError(
                "DDP's static_graph=True delays and replays reductions on its own. Leave it out."
            )
        if any(weight.stored.dtype != "float32" for weight in self._parameters):
            raise SettingError(
                "DDP would sum a half model's gradients in half. Wrap it in float32, and use O2."
            )
        self._unused: set[Weight] = set()

    def install(self) -> None:
        if self._policy.reduce_in_half:
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks as hooks

            hook = hooks.fp16_compress_hook if self._policy.dtype == "float16" else hooks.bf16_compress_hook
            for ddp in self._engines:
                ddp.register_comm_hook(self._group, hook)
        for weight, parameter in self._parameters.items():
            self._watch(weight, parameter)

    @contextlib.contextmanager
    def forward(self, reducing: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for ddp in () if reducing else self._engines:
                stack.enter_context(ddp.no_sync())
            yield

    def _real(self, weight: Weight, gradient: Tensor) -> Tensor | None:
        return None if weight in self._unused else gradient

    def differentiate(self, scaled: Tensor, retain: bool) -> None:
        self._unused = set()
        if self._fold is not None:
            with suspended(scaled.device.type):
                for ddp in self._engines:
                    everything = [
                        p for p in ddp.parameters() if p.requires_grad and ddp.find_unused_parameters
                    ]
                    private.expect_every_gradient(ddp, _touching(everything))
        if scaled.requires_grad:
            scaled.backward(retain_graph=retain)
        if self._fold is not None:
            # DDP waits for every weight. One that this replica did not use joins with its window's sum.
            self._unused = {w for w in self._parameters if w not in (self._seen or ())}
            if self._unused:
                with suspended(scaled.device.type):
                    _touching([p for w, p in self._parameters.items() if w in self._unused]).backward()

    def gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._parameters.values()]


def _touching(parameters: Sequence[torch.Tensor]) -> Tensor:
    """A scalar that gives each of these a gradient of zeros."""
    with torch.enable_grad():
        return sum((parameter.sum() * 0 for parameter in parameters), torch.zeros(()))


class FsdpReplicas(TorchReplicas):
    def __init__(self, engines: list[Any], models: Models, policy: Policy, rounded: dict[Any, None]) -> None:
        sharded = [p for p in models.parameters.values() if is_sharded(p)]
        mesh = sharded[0].device_mesh
        if mesh.ndim > 1 and mesh.size() != dist.get_world_size():
            raise SettingError("A mesh of several dimensions must span every process.")
        super().__init__(engines, models, policy, mesh.get_group() if mesh.ndim == 1 else None)
        self._require_all(set(sharded), "fully_shard")
        if policy.reduce_in_half:
            raise SettingError(
                "FSDP2 chooses its own type to reduce in: MixedPrecisionPolicy(reduce_dtype=...)."
            )
        places = sharded[0].placements
        self._shard_groups = [mesh.get_group(i) for i, place in enumerate(places) if not place.is_replicate()]
        self._rounded = rounded
        self._awaiting_backward = False
        self._paused: list[Region] = []
        self._gathered: set[torch.Tensor] = set()
        by_parameter = {p: w for w, p in models.parameters.items()}
        self._slots = {
            engine: [
                (module, name, by_parameter[parameter])
                for module in engine.modules()
                for name, parameter in module.named_parameters(recurse=False)
                if parameter in by_parameter
            ]
            for engine in engines
        }

    def install(self) -> None:
        for engine in self._engines:
            # Around FSDP2's own hooks, whose copies and views of parameters a region must not touch.
            self._handles += [
                engine.register_forward_pre_hook(self._pause, prepend=True),
                engine.register_forward_pre_hook(self._on_gathered),
                engine.register_forward_pre_hook(self._resume),
                engine.register_forward_hook(self._pause, prepend=True),
                engine.register_forward_hook(self._resume, always_call=True),
            ]

    def _pause(self, *_: Any) -> None:
        self._paused = open_regions()
        for region in self._paused:
            region.suspended = True

    def _resume(self, *_: Any) -> None:
        while self._paused:
            self._paused.pop().suspended = False

    def restore(self) -> None:
        super().restore()
        self._sync(True)
        for engine in self._engines:
            engine.reshard()

    @contextlib.contextmanager
    def forward(self, reducing: bool) -> Iterator[None]:
        """Drop whole parameters that an evaluation left gathered: they would miss a later load or flush."""
        if not self._awaiting_backward:
            for engine in self._engines:
                engine.reshard()
        self._awaiting_backward = self._awaiting_backward or torch.is_grad_enabled()
        yield

    def _on_gathered(self, engine: Any, _: Any) -> None:
        """FSDP2 has put whole parameters in the shards' places. It uses the same objects every time."""
        for module, name, weight in self._slots[engine]:
            parameter = getattr(module, name)
            if is_sharded(parameter) or parameter in self._gathered:
                continue
            self._gathered.add(parameter)
            if weight.half:
                self._rounded[parameter] = None
            if weight.trainable:
                parameter.grad_dtype = torch.float32
                self._watch(weight, parameter)

    def _sync(self, reducing: bool) -> None:
        for engine in self._engines:
            engine.set_requires_gradient_sync(reducing, recurse=False)

    def _kept_local(self, parameter: torch.Tensor) -> None:
        parameter.grad = None

    def differentiate(self, scaled: Tensor, retain: bool) -> None:
        self._awaiting_backward = False
        self._sync(self._fold is not None)
        if scaled.requires_grad:
            scaled.backward(retain_graph=retain)

    def gradients(self) -> list[Tensor | None]:
        seen, fold = self._seen or {}, self._fold
        if fold is None:
            return [seen.get(weight) for weight in self._parameters]
        rest = self.mean_gradients({w: fold(w, None) for w in self._parameters if w not in seen}, None)
        return [rest[w] if w in rest else shard_of(p.grad) for w, p in self._parameters.items()]

    def across_shards(self, vector: Tensor) -> Tensor:
        total = vector.clone()
        for group in self._shard_groups:
            dist.all_reduce(total, group=group)
        return total
