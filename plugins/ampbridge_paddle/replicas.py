"""Data parallelism with `paddle.DataParallel`.

The wrapper's own reducer is switched off, and the gradients are all-reduced over its process group instead.
The reducer would send the raw gradients of every micro-batch, where the step sends weighted sums once for
each update. It also fails or hangs when a parameter has a gradient on one replica only.
"""

import gc
import math
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle.distributed as dist

from ampbridge import Policy, SettingError
from ampbridge.backend import Array, Cell, Ops, Replicas, Shape, Tensor, Weight, gather_text
from ampbridge_paddle.model import Models, is_replicated
from ampbridge_paddle.private import eager
from ampbridge_paddle.private import primitives as p
from ampbridge_paddle.private.places import Place
from ampbridge_paddle.state import TensorCell

_BUCKET_SIZE = 2**20
"""Small gradients are reduced together, in buckets of at most this many elements."""
_runs_holding: Counter[int] = Counter()


def find_wrappers(models: Models, known: Sequence[Any] = ()) -> list[Any]:
    """Return the DataParallel layers that hold the parameters, even if the user passed what they wrap."""
    if models.in_program or not dist.is_initialized() or dist.get_world_size() < 2:
        return []
    trainable = {id(t): w for w, t in models.parameters.items() if w.trainable}

    def outside(wrappers: Sequence[Any]) -> list[Weight]:
        held = {id(t) for layer in wrappers for t in layer.parameters() if not getattr(t, "no_sync", False)}
        return [weight for key, weight in trainable.items() if key not in held]

    def holding(candidates: Sequence[object]) -> list[Any]:
        wrappers: Iterator[Any] = filter(is_replicated, candidates)
        return [layer for layer in wrappers if any(id(t) in trainable for t in layer.parameters())]

    wrappers = holding(known or models.wrappers)
    if outside(wrappers):
        gc.collect()  # Otherwise a dead wrapper could be found on some replicas only.
        wrappers = holding(gc.get_objects())
    if wrappers and (left := outside(wrappers)):
        raise SettingError(
            f"DataParallel replicates some of the weights, but not {left[0].name!r}. Wrap every layer that "
            "trains, and mark no weight no_sync."
        )
    if len({tuple(wrapper.group.ranks) for wrapper in wrappers}) > 1:
        raise SettingError("The DataParallel wrappers have different groups. Give them all one group.")
    return wrappers


def _release(wrappers: Sequence[Any]) -> None:
    for wrapper in wrappers:
        _runs_holding[id(wrapper)] -= 1
        if not _runs_holding[id(wrapper)]:
            del _runs_holding[id(wrapper)]
            eager.set_gradient_sync(wrapper, True)


class PaddleReplicas(Replicas):
    def __init__(self, wrappers: Sequence[Any], policy: Policy, ops: Ops, place: Place) -> None:
        self._place = place
        self._wrappers, self._group, self._ops = wrappers, wrappers[0].group, ops
        self.count, self.rank, self.is_first = self._group.nranks, self._group.rank, self._group.rank == 0
        self._reduce_dtype = policy.dtype if policy.reduce_in_half else "float32"
        if policy.reduce_in_half and self._group.backend.lower() != "nccl":
            raise SettingError(
                f"reduce_in_half needs NCCL, and this group uses {self._group.backend}: Paddle's gloo adds "
                "half values wrongly. Leave it off, and gradients travel in float32."
            )

    def install(self) -> None:
        """Switch the wrappers' reducers off until `restore`, or until the run is garbage-collected."""
        for wrapper in self._wrappers:
            _runs_holding[id(wrapper)] += 1
            eager.set_gradient_sync(wrapper, False)
        self._release = weakref.finalize(self, _release, self._wrappers)

    def restore(self) -> None:
        self._release()

    def share_first(self, parameters: Sequence[Tensor]) -> None:
        """Give new parameters the first replica's values, as DataParallel does with those that it wraps."""
        for parameter in parameters:
            cell = TensorCell(parameter)
            value = p.copy(cell.read())
            dist.broadcast(value, self._group.ranks[0], self._group)
            cell.write(value)

    def _average(self, tensor: Tensor, dtype: str = "float32") -> Tensor:
        """All-reduce `tensor`, which is overwritten, to its mean. Dividing first keeps the sum in range."""
        tensor = p.scale_(tensor.contiguous(), 1 / self.count)
        if dtype != "float32":
            tensor = p.to_half(tensor, dtype)
        dist.all_reduce(tensor, group=self._group)
        return p.cast(tensor, "float32")

    def mean(self, vector: Tensor, when: Tensor | None) -> Tensor:
        return self._average(p.copy(vector)) if when is None or bool(when) else vector

    def mean_gradients(self, gradients: Mapping[Weight, Tensor], when: Tensor | None) -> dict[Weight, Tensor]:
        means = dict(gradients)
        if when is not None and not bool(when):
            return means
        for bucket in _buckets([w for w in gradients if 0 not in w.stored.shape]):
            if len(bucket) == 1 and bucket[0].stored.shape:
                parts = [self._average(gradients[bucket[0]], self._reduce_dtype)]
            else:
                mean = self._average(self._ops.pack([gradients[w] for w in bucket]), self._reduce_dtype)
                parts = self._ops.unpack(mean, [w.stored.shape for w in bucket])
            means.update(zip(bucket, parts, strict=True))
        return means

    def own_cell(self, name: str, shape: Shape, dtype: str) -> Cell:
        return TensorCell(p.full(shape, 0, dtype, self._place))

    def _gather(self, vector: Array) -> list[Array]:
        found: list[Tensor] = []
        dist.all_gather(found, eager.from_array(vector, self._place), group=self._group)
        return [tensor.numpy() for tensor in found]

    def collect(self, cell: Cell) -> list[Array]:
        value = cell.numpy()
        parts = self._gather(value.ravel()) if value.size else [value] * self.count
        return [part.reshape(cell.shape) for part in parts]

    def distribute(self, cell: Cell, values: Sequence[Array]) -> None:
        cell.load(values[self._group.rank])

    def share_text(self, text: str) -> list[str]:
        return gather_text(text, self._gather)


def _buckets(weights: Sequence[Weight]) -> list[list[Weight]]:
    """Group weights for all-reduce.

    `bucketed` groups them differently, and over three or more replicas the order of a sum can depend on that.
    """
    buckets: list[list[Weight]] = []
    filling: list[Weight] = []
    used = 0
    for weight in weights:
        size = math.prod(weight.stored.shape)
        if size >= _BUCKET_SIZE // 2:
            buckets.append([weight])
            continue
        if not filling or used + size > _BUCKET_SIZE:
            filling, used = [], 0
            buckets.append(filling)
        filling.append(weight)
        used += size
    return buckets
