"""The sequences that have no seat, in one queue for each owner. No operation grows with their number."""

from collections import OrderedDict
from collections.abc import Iterator

from saguaro.engine.sequence import Owner, Sequence


class Waiting:
    def __init__(self) -> None:
        self._queues: OrderedDict[Owner, OrderedDict[Sequence, None]] = OrderedDict()  # in the order of their turns
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def owners(self) -> Iterator[Owner]:
        return iter(self._queues)

    def first_of(self, owner: Owner) -> Sequence | None:
        return next(iter(self._queues.get(owner, ())), None)

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.owner, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """One that has lost its seat goes first in its queue, and its owner has the next turn."""
        self.append(sequence)
        self._queues[sequence.owner].move_to_end(sequence, last=False)
        self._queues.move_to_end(sequence.owner, last=False)

    def take(self, sequence: Sequence) -> None:
        """Its owner has had a turn, and goes to the back."""
        self._queues.move_to_end(sequence.owner)
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        queue = self._queues.get(sequence.owner)
        if queue is None or sequence not in queue:
            return
        del queue[sequence]
        self._count -= 1
        if not queue:
            del self._queues[sequence.owner]
