"""Which weights the micro-batches of an accumulation window used, as far as the host saw.

A weight that no micro-batch used must not be updated. Without this record the device would decide that for
each weight apart, which costs a mixture of experts thousands of operations.
"""

from collections.abc import Collection

from ampbridge.backend.records import Usage


class UsageHistory:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Collection[int], bool]] = {}

    def note(self, position: int, used: Collection[int], *, counts: bool) -> None:
        """Record the places of the weights that a micro-batch used, and whether its weight is surely above 0."""
        self._seen[position] = used, counts

    def clear(self) -> None:
        self._seen = {}

    def summary(self, length: int | None) -> Usage | None:
        """What is known of a window of this many micro-batches, or None if the host missed one of them."""
        if not self._seen or len(self._seen) != length:
            return None
        certain: set[int] = set().union(*(used for used, counts in self._seen.values() if counts))
        doubtful = [set(used) for used, counts in self._seen.values() if not counts]
        alike: dict[tuple[bool, ...], list[int]] = {}
        for place in sorted(set().union(*doubtful) - certain):
            alike.setdefault(tuple(place in used for used in doubtful), []).append(place)
        return tuple(sorted(certain)), tuple(map(tuple, alike.values()))
