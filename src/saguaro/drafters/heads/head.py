"""The base of every head: a drafter that reads the target's hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from saguaro.arrays import Ints
from saguaro.drafters.heads.late import LateChoices
from saguaro.drafters.heads.received import ReceivedStates
from saguaro.kv.batch import OwnArray
from saguaro.runtime.heads import HeadRunner
from saguaro.speculation.drafter import NodeDrafter
from saguaro.speculation.messages import Accuracy, States
from saguaro.speculation.trees import DraftSequence, DraftTrees

# A head can start on a prompt only once the target has read it, but then reads many times faster than a draft model.
_MAX_BACKLOG = 256

# The positions of a sequence from one up to another.
Stretch = tuple[DraftSequence, int, int]


class HeadDrafter(NodeDrafter, ABC):
    """It comes first among the bases of a drafter, so that the others have opened a sequence before it does."""

    def __init__(self, runner: HeadRunner) -> None:
        self.aux_layers = runner.head.aux_layers
        self.aux_width = runner.head.aux_width
        self._arrays = runner.backend.state_arrays
        self._received: dict[int, ReceivedStates] = {}  # by a sequence's number
        self._late_choices = LateChoices()

    def open(self, sequence: DraftSequence) -> None:
        super().open(sequence)
        self._received[sequence.number] = ReceivedStates(self._arrays, self._first_wanted(sequence), self.aux_width)

    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        super().close(trees, sequence)
        del self._received[sequence.number]
        self._late_choices.forget(sequence)

    def accuracy(self, trees: DraftTrees, nodes: Ints, tokens: Ints) -> Accuracy:
        return self._late_choices.added_to(super().accuracy(trees, nodes, tokens), trees, nodes, tokens)

    def is_ready(self, sequence: DraftSequence) -> bool:
        return self._has_verified_states(sequence) and self.backlog(sequence) <= _MAX_BACKLOG

    def wanted_states(self) -> dict[int, int]:
        return {number: states.end for number, states in self._received.items() if states.wants_more}

    def give_states(self, given: Iterable[States]) -> None:
        for message in given:
            states = self._received[message.sequence]
            states.extend(message.start, message.data)
            states.pages = message.pages

    def _prompt_to_read(self, sequence: DraftSequence) -> list[int]:
        """A head sees an image through the target's states."""
        return sequence.tokens

    def _states(self, sequence: DraftSequence) -> ReceivedStates:
        return self._received[sequence.number]

    def _aux_states(self, stretches: Iterable[Stretch]) -> OwnArray:
        """The target's states in these stretches, end to end."""
        halves = [self._states(sequence).between(start, end) for sequence, start, end in stretches]
        return self._arrays.from_halves(self._arrays.join(halves))

    @abstractmethod
    def _first_wanted(self, sequence: DraftSequence) -> int:
        """The position from which it needs a new sequence's states."""

    @abstractmethod
    def _has_verified_states(self, sequence: DraftSequence) -> bool:
        """Whether all the states that it needs for the verified tokens have come."""
