"""The sequences that have no running slot, in one queue for each client. No operation grows with their number."""

from collections import OrderedDict
from collections.abc import Iterator

from saguaro.engine.sequence import Client, Sequence


class Waiting:
    def __init__(self) -> None:
        self._queues: OrderedDict[Client, OrderedDict[Sequence, None]] = OrderedDict()  # in the order of their turns
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def clients(self) -> Iterator[Client]:
        return iter(self._queues)

    def first_of(self, client: Client) -> Sequence | None:
        return next(iter(self._queues.get(client, ())), None)

    def append(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.client, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """One that has lost its running slot goes first in its queue, and its client has the next turn."""
        self.append(sequence)
        self._queues[sequence.client].move_to_end(sequence, last=False)
        self._queues.move_to_end(sequence.client, last=False)

    def take(self, sequence: Sequence) -> None:
        """Its client has had a turn, and goes to the back."""
        self._queues.move_to_end(sequence.client)
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        queue = self._queues.get(sequence.client)
        if queue is None or sequence not in queue:
            return
        del queue[sequence]
        self._count -= 1
        if not queue:
            del self._queues[sequence.client]
