"""Runs a planner for chains, the paper's or a user's, on the forest. Of a tree it sees the likeliest chain."""

import operator
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from saguaro.arrays import Ints
from saguaro.errors import SpeculatorError
from saguaro.sampling.coupling import Guess
from saguaro.speculation.planners.chain import Outcome, Planner, Speculation
from saguaro.speculation.planners.planner import PredictedOutcomes
from saguaro.speculation.trees import DraftSequence, DraftTrees


class ChainPlanner:
    sees_trees = False

    def __init__(self, planner: Planner, vocab: int) -> None:
        self._planner = planner
        self._vocab = vocab
        self._shown: WeakKeyDictionary[DraftSequence, Speculation] = WeakKeyDictionary()

    def plan(self, trees: DraftTrees, proposed: Ints, budget: int) -> PredictedOutcomes:
        planned: list[tuple[int, int]] = []
        for seq_index in np.unique(trees.nodes.seq_index[proposed]).tolist():
            sequence, chain = trees.sequences[seq_index], trees.likeliest_chain(seq_index)
            speculation = self._shown[sequence] = _speculation(trees, sequence, chain)
            wanted = self._planner.plan(speculation, budget)
            if not isinstance(wanted, Iterable):
                raise SpeculatorError(f"{self._name}.plan returned {wanted!r}; it must return a list of Outcome")
            outcomes = [self._checked(outcome, len(chain)) for outcome in list(wanted)[:budget]]
            planned += [(chain[accepted], bonus) for accepted, bonus in dict.fromkeys(outcomes)]
        nodes, tokens = np.array(planned, np.int64).reshape(-1, 2).T
        return PredictedOutcomes(nodes, tokens, np.ones(len(planned)))

    def observe(self, sequence: DraftSequence, verified: list[int]) -> None:
        speculation = self._shown.pop(sequence, None)
        if speculation is not None:
            accepted = 0
            while accepted < len(verified) - 1 and speculation.tokens[accepted : accepted + 1] == [verified[accepted]]:
                accepted += 1
            self._planner.observe(speculation, Outcome(accepted, verified[accepted]))

    def fan_outs(self, lookahead: int, budget: int) -> Sequence[int]:
        return self._planner.fan_outs(lookahead, budget)

    @property
    def _name(self) -> str:
        return type(self._planner).__name__

    def _checked(self, outcome: Outcome, positions: int) -> Outcome:
        """A user's planner may return any pair, with any kind of numbers."""
        try:
            accepted, bonus = outcome
        except (TypeError, ValueError):
            raise SpeculatorError(f"{self._name} planned {outcome!r}, which is no Outcome(accepted, bonus)") from None
        are_whole = hasattr(accepted, "__index__") and hasattr(bonus, "__index__")
        if not (are_whole and 0 <= accepted < positions and 0 <= bonus < self._vocab):
            raise SpeculatorError(
                f"{self._name} planned the impossible outcome ({accepted}, {bonus}): the proposal has {positions - 1} "
                f"tokens to accept and the vocabulary has {self._vocab}, and both numbers must be whole"
            )
        return Outcome(operator.index(accepted), operator.index(bonus))


def _speculation(trees: DraftTrees, sequence: DraftSequence, chain: list[int]) -> Speculation:
    rows = trees.nodes.candidate_row[chain]
    guesses = []
    for tokens, scores, q in zip(*(column[rows].tolist() for column in trees.candidates), strict=True):
        listed = [(token, score) for token, score in zip(tokens, scores, strict=True) if token >= 0]
        ranked = sorted(listed, key=lambda pair: -pair[1])
        guesses.append(Guess(tokens[0], [token for token, _ in ranked], [score for _, score in ranked], q))
    sent = trees.nodes.token[chain[1:]].tolist()
    return Speculation(sent, guesses, sequence.proposal.from_backup, sequence.sampler.sampling_params.temperature > 0)
