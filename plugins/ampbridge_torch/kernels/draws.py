"""The random numbers of stochastic rounding. torch's own generators are never used.

Under `native`, a weight's elements are counted in memory order, in pages. An element's word is the entry of one fixed
random table for its place in the page, XORed with a hash of the seed, the update's number, the weight's site and the page.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ampbridge.backend import DrawKey, Draws, IntegerOps, Tensor, Weight, host_words, philox
from ampbridge_torch.private import graphs
from ampbridge_torch.state.shards import first_place, shard_of

PAGE = 2**18
_WORD, _HALF_WORD = 2**32 - 1, 2**16 - 1


@torch.library.custom_op("ampbridge::philox", mutates_args=())
def _philox(
    step: torch.Tensor, seed: int, stream: int, sites: Sequence[int], counts: Sequence[int]
) -> torch.Tensor:
    """One node of a graph, where Philox would be a hundred."""
    blocks = [torch.arange(count, device=step.device) for count in counts]
    numbers = [torch.full_like(own, site) for own, site in zip(blocks, sites, strict=True)]
    ops = IntegerOps(int, lambda word, bits: word >> bits, lambda words: torch.stack(words, 1).view(-1))
    return philox(ops, [torch.cat(blocks), stream, step.long(), torch.cat(numbers)], seed)


_philox.register_fake(
    lambda step, seed, stream, sites, counts: step.new_empty(4 * sum(counts), dtype=torch.int64)
)


def philox_draws(key: DrawKey, sites: Sequence[tuple[int, int]]) -> Draws:
    words = _philox(key.step, key.seed, key.stream, [site for site, _ in sites], [n for _, n in sites])
    return (words & _HALF_WORD).float(), (words >> 16).float()


def noise(words: torch.Tensor, *, high: bool) -> torch.Tensor:
    """One half of each of the table's int32 words. The draw is 65535 less this."""
    return (words >> 16).bitwise_and_(_HALF_WORD) if high else words & _HALF_WORD


def as_draw(noise: torch.Tensor) -> torch.Tensor:
    return (_HALF_WORD - noise).float()


def _mixed(x: Tensor) -> Tensor:
    """A bijection of 32-bit words, which are held in Python's integers or in int64. No product overflows."""
    x = ((x >> 16) ^ x) * 0x45D9F3B & _WORD
    x = ((x >> 16) ^ x) * 0x45D9F3B & _WORD
    return (x >> 16) ^ x


def _salts(key: DrawKey, site: int, pages: Tensor) -> Tensor:
    own = _mixed(_mixed(_mixed(_mixed(key.seed & _WORD) ^ (key.seed >> 32)) ^ key.stream) ^ site)
    return _mixed((pages + own) & _WORD)


def _offsets(salts: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
    turn = step.to(salts.device, torch.int64) * 0x9E3779B9
    return (_mixed((salts + turn) & _WORD) - 2**31).int()


class Span(NamedTuple):
    """Neighbouring elements of one weight, or of this replica's shard of it."""

    weight: Weight
    start: int
    size: int


class Offsets(NamedTuple):
    """One update's hash of each page, and for each weight the position among them of its page 0."""

    values: torch.Tensor
    origins: Mapping[Weight, int]


class QuickDraws:
    """The draws of one run's trainable `parameters` under `native`. Make it at set-up, outside any graph."""

    def __init__(self, seed: int, parameters: Mapping[Weight, torch.Tensor]) -> None:
        self._parameters = parameters
        self._places = {w: (first_place(p), shard_of(p).numel()) for w, p in parameters.items()}
        needed = min(PAGE, max((first + count for first, count in self._places.values()), default=0))
        table = torch.from_numpy(host_words(needed, seed, _WORD, 0, 0).astype(np.uint32).view(np.int32))
        devices = {parameter.device for parameter in parameters.values()}
        self._tables = {device: graphs.static(table.to(device)) for device in devices}
        self._salts: dict[tuple[int, torch.device], Offsets] = {}

    def _pages(self, weight: Weight) -> tuple[int, int]:
        first, count = self._places[weight]
        return first // PAGE, -(-(first + count) // PAGE)

    def of(self, key: DrawKey, site: int, weight: Weight) -> Draws:
        """Traced. The draws of one weight, in its shape."""
        like, (first, count) = shard_of(self._parameters[weight]), self._places[weight]
        pages, start = torch.arange(*self._pages(weight), device=like.device), first % PAGE
        words = self._tables[like.device] ^ _offsets(_salts(key, site, pages), key.step)[:, None]
        words = words.view(-1)[start : start + count]
        order = sorted([(-step, axis) for axis, step in enumerate(like.stride())])
        axes = [axis for _, axis in order]
        words = words.view([like.shape[axis] for axis in axes])
        words = words.permute([axes.index(axis) for axis in range(like.ndim)]).to(key.step.device)
        return as_draw(noise(words, high=False)), as_draw(noise(words, high=True))

    def offsets(self, key: DrawKey, sites: Mapping[Weight, int], device: torch.device) -> Offsets:
        """Hash all the pages of all the weights at once, for `words`."""
        if (key.stream, device) not in self._salts:
            salts, origins, count = [], {}, 0
            for weight in self._places:
                first, end = self._pages(weight)
                salts.append(_salts(key, sites[weight], np.arange(first, end, dtype=np.int64)))
                origins[weight], count = count - first, count + end - first
            joined = torch.from_numpy(np.concatenate(salts)).to(device, non_blocking=True)
            self._salts[key.stream, device] = Offsets(joined, origins)
        known = self._salts[key.stream, device]
        return Offsets(_offsets(known.values, key.step), known.origins)

    def words(self, offsets: Offsets, spans: Sequence[Span]) -> torch.Tensor:
        """One int32 vector with the words of all the spans, in at most three launches."""
        table, entries, hashes = self._tables[offsets.values.device], [], []
        for weight, start, size in spans:
            place = self._places[weight][0] + start
            end = place + size
            while place < end:
                page, within = divmod(place, PAGE)
                count = min(end - place, PAGE - within)
                entries.append(table[within : within + count])
                hashes.append(offsets.values[offsets.origins[weight] + page].expand(count))
                place += count
        if len(entries) == 1 and table.is_cpu:
            return entries[0] ^ hashes[0]
        return torch.cat(entries).bitwise_xor_(torch.cat(hashes))
