"""Changes, which can be undone, on top of a large sorted list that never changes."""

from bisect import bisect_left, insort
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from ..cells import Addresses

Item = TypeVar("Item")
Journal = list[Callable[[], object]]


class Overlay(Generic[Item]):
    """Items by address. The originals are built on demand, since few are ever looked at."""

    def __init__(
        self,
        addresses: Addresses,
        build: Callable[[int], Item],
        address_of: Callable[[Item], int],
        journal: Journal,
    ) -> None:
        order = np.argsort(addresses, kind="stable")
        self._order = order.data
        self._addresses = addresses[order].data
        self._build = build
        self._address_of = address_of
        self._journal = journal
        self.removed: set[Item] = set()  # originals only
        self.added: list[Item] = []  # by address

    def between(self, start: int, end: int) -> list[Item]:
        first = bisect_left(self._addresses, start)
        last = bisect_left(self._addresses, end, first)
        found = [self._build(self._order[i]) for i in range(first, last)]
        if self.removed:
            found = [item for item in found if item not in self.removed]
        if self.added:
            first = bisect_left(self.added, start, key=self._address_of)
            last = bisect_left(self.added, end, first, key=self._address_of)
            found += self.added[first:last]
        return found

    def last_at_or_before(self, address: int) -> list[Item]:
        """The items at the highest address that does not exceed `address`."""
        candidates = []
        index = bisect_left(self._addresses, address + 1)
        while index and self._build(self._order[index - 1]) in self.removed:
            index -= 1
        if index:
            candidates.append(self._addresses[index - 1])
        if index := bisect_left(self.added, address + 1, key=self._address_of):
            candidates.append(self._address_of(self.added[index - 1]))
        return self.between(max(candidates), max(candidates) + 1) if candidates else []

    def add(self, item: Item) -> None:
        insort(self.added, item, key=self._address_of)
        self._journal.append(lambda: self._take_added(item))

    def remove(self, item: Item) -> None:
        if self._take_added(item):
            self._journal.append(lambda: insort(self.added, item, key=self._address_of))
        else:
            assert item not in self.removed
            self.removed.add(item)
            self._journal.append(lambda: self.removed.remove(item))

    def replace(self, old: Item, new: Item) -> None:
        self.remove(old)
        self.add(new)

    def _take_added(self, item: Item) -> bool:
        address = self._address_of(item)
        index = bisect_left(self.added, address, key=self._address_of)
        while index < len(self.added) and self._address_of(self.added[index]) == address:
            if self.added[index] == item:
                del self.added[index]
                return True
            index += 1
        return False
