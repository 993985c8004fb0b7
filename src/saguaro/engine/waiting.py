"""The sequences that have no seat, in one line for each owner. No operation grows with their number."""

from collections import OrderedDict
from collections.abc import Iterator

from saguaro.engine.sequence import Owner, Sequence


class Waiting:
    def __init__(self) -> None:
        self._lines: OrderedDict[Owner, OrderedDict[Sequence, None]] = OrderedDict()  # in the order of their turns
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def owners(self) -> Iterator[Owner]:
        return iter(self._lines)

    def first_of(self, owner: Owner) -> Sequence | None:
        return next(iter(self._lines.get(owner, ())), None)

    def append(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.owner, OrderedDict())[sequence] = None
        self._count += 1

    def put_back(self, sequence: Sequence) -> None:
        """One that has lost its seat goes first in its line, and its owner has the next turn."""
        self.append(sequence)
        self._lines[sequence.owner].move_to_end(sequence, last=False)
        self._lines.move_to_end(sequence.owner, last=False)

    def take(self, sequence: Sequence) -> None:
        """Its owner has had a turn, and goes to the back."""
        self._lines.move_to_end(sequence.owner)
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        line = self._lines.get(sequence.owner)
        if line is None or sequence not in line:
            return
        del line[sequence]
        self._count -= 1
        if not line:
            del self._lines[sequence.owner]
