"""The random numbers of stochastic rounding. torch's own generators are never used.

Under `native`, a weight's elements are counted in memory order, in pages. An element's noise is the top 16 bits of
`(entry ^ offset) * factor` modulo 2^32. The entry is that of one fixed random table for its place in the page. The
factor is a hash of the update's number, and the offset one of that number, the weight's site and the page. Without the
factor, two elements would keep one relation for the whole run, and their errors would not average out.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ampbridge.backend import DrawKey, Draws, IntegerOps, Tensor, Weight, host_words, philox
from ampbridge_torch.private import graphs
from ampbridge_torch.state.shards import first_place, shard_of

PAGE = 2**18
_WORD, _HALF_WORD = 2**32 - 1, 2**16 - 1
_OF_FACTORS = 0
"""It stands in the place of a site."""
_SCHEMA = "(Tensor step, SymInt seed, SymInt stream, SymInt[] sites, SymInt[] counts) -> Tensor"
"""torch 2.6 cannot infer it from these annotations."""


@torch.library.custom_op("ampbridge::philox", mutates_args=(), schema=_SCHEMA)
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
    """One update's hashes, in int32's range."""
    turn = step.to(salts.device, torch.int64) * 0x9E3779B9
    return _mixed((salts + turn) & _WORD) - 2**31


class Span(NamedTuple):
    """Neighbouring elements of one weight, or of this replica's shard of it."""

    weight: Weight
    start: int
    size: int


class Offsets(NamedTuple):
    """One update's hashes."""

    values: torch.Tensor
    """One for each page."""
    factors: torch.Tensor
    """That of the weights, and that of the second moments."""
    origins: Mapping[Weight, int]
    """For each weight, the position in `values` that its page 0 has or would have."""


class QuickDraws:
    """The draws of one run's trainable `parameters` under `native`. Make it at set-up, outside any graph."""

    def __init__(self, seed: int, parameters: Mapping[Weight, torch.Tensor]) -> None:
        self._parameters = parameters
        self._places = {w: (first_place(p), shard_of(p).numel()) for w, p in parameters.items()}
        needed = min(PAGE, max((first + count for first, count in self._places.values()), default=0))
        table = torch.from_numpy(host_words(needed, seed, _WORD, 0, 0).astype(np.uint32).view(np.int32))
        devices = {parameter.device for parameter in parameters.values()}
        self._tables = {device: graphs.static(table.to(device)) for device in devices}
        self._salts: dict[tuple[int, torch.device], tuple[torch.Tensor, dict[Weight, int]]] = {}

    def _pages(self, weight: Weight) -> tuple[int, int]:
        first, count = self._places[weight]
        return first // PAGE, -(-(first + count) // PAGE)

    def of(self, key: DrawKey, site: int, weight: Weight) -> Draws:
        """Traced. The draws of one weight, in its shape."""
        like, (first, count) = shard_of(self._parameters[weight]), self._places[weight]
        pages, start = torch.arange(*self._pages(weight), device=like.device), first % PAGE
        offsets = _offsets(_salts(key, site, pages), key.step)[:, None]
        factors = _offsets(_salts(key, _OF_FACTORS, torch.arange(2, device=like.device)), key.step) | 1
        axes = [axis for _, axis in sorted([(-step, axis) for axis, step in enumerate(like.stride())])]

        def draws(factor: torch.Tensor) -> torch.Tensor:
            words = ((self._tables[like.device].long() ^ offsets) * factor).view(-1)[start : start + count]
            noise = ((words >> 16) & _HALF_WORD).view([like.shape[axis] for axis in axes])
            return as_draw(noise.permute([axes.index(axis) for axis in range(like.ndim)])).to(key.step.device)

        return draws(factors[0]), draws(factors[1])

    def offsets(self, key: DrawKey, sites: Mapping[Weight, int], device: torch.device) -> Offsets:
        """Hash all the pages of all the weights at once."""
        if (key.stream, device) not in self._salts:
            salts, origins, count = [_salts(key, _OF_FACTORS, np.arange(2, dtype=np.int64))], {}, 0
            for weight in self._places:
                first, end = self._pages(weight)
                salts.append(_salts(key, sites[weight], np.arange(first, end, dtype=np.int64)))
                origins[weight], count = count - first, count + end - first
            joined = torch.from_numpy(np.concatenate(salts)).to(device, non_blocking=True)
            self._salts[key.stream, device] = joined, origins
        known, origins = self._salts[key.stream, device]
        hashes = _offsets(known, key.step).int()
        return Offsets(hashes[2:], hashes[:2] | 1, origins)

    def pages(self, offsets: Offsets, span: Span) -> Iterator[tuple[torch.Tensor, int]]:
        """For each page that a span meets, the table's entries and the page's position in `offsets.values`."""
        table, place = self._tables[offsets.values.device], self._places[span.weight][0] + span.start
        end = place + span.size
        while place < end:
            page, within = divmod(place, PAGE)
            count = min(end - place, PAGE - within)
            yield table[within : within + count], offsets.origins[span.weight] + page
            place += count

    def noise(self, offsets: Offsets, spans: Sequence[Span], *, of_moment: bool) -> torch.Tensor:
        """One int32 vector for all the spans, in a fixed number of launches. A draw is 65535 less its noise."""
        pages = [page for span in spans for page in self.pages(offsets, span)]
        words = torch.cat([entries for entries, _ in pages])
        words ^= torch.cat([offsets.values[page].expand(len(entries)) for entries, page in pages])
        return words.mul_(offsets.factors[int(of_moment)]).bitwise_right_shift_(16).bitwise_and_(_HALF_WORD)
