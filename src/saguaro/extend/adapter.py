"""Runs a user's `Drafter` on the draft trees. It sees each branch as a chain, which grows a guess at a time."""

import operator
from collections.abc import Iterable, Sequence
from typing import SupportsIndex

from saguaro.arrays import Ints
from saguaro.errors import SpeculatorError
from saguaro.extend.drafter import Branch, Context, Drafter
from saguaro.sampling.coupling import Candidates, Guess, Sparse
from saguaro.speculation.drafter import Adoption, NodeDrafter
from saguaro.speculation.trees import DraftSequence, DraftTrees


class PluginDrafter(NodeDrafter):
    def __init__(self, plugin: Drafter, vocab: int) -> None:
        self._plugin = plugin
        self._vocab = vocab
        self._contexts: dict[DraftSequence, Context] = {}
        # Each sequence's branches, by their outcome: the tokens after the verified ones, up to the branch's start.
        self._branches: dict[DraftSequence, dict[tuple[int, ...], Branch]] = {}

    def open(self, sequence: DraftSequence) -> None:
        self._contexts[sequence] = Context(list(sequence.tokens), len(sequence.tokens))
        self._branches[sequence] = {}
        self._plugin.open(self._contexts[sequence])

    def close(self, trees: DraftTrees, sequence: DraftSequence) -> None:
        del self._branches[sequence]
        self._plugin.close(self._contexts.pop(sequence))

    def held_pages(self) -> int:
        return int(self._plugin.held_pages())

    def backlog(self, sequence: DraftSequence) -> int:
        return int(self._plugin.backlog(self._contexts[sequence]))

    def catch_up(self, sequence: DraftSequence, tokens: int) -> bool:
        return bool(self._plugin.catch_up(self._contexts[sequence], tokens))

    def candidates_after(self, trees: DraftTrees, nodes: Ints, proposing: bool) -> Candidates:
        branches = []
        for node in nodes.tolist():
            path = trees.path(node)
            sequence = trees.sequences[trees.nodes.seq_index[node]]
            level = int(trees.nodes.level[node])
            if not proposing:
                branch = self._new_branch(sequence, path)
            elif level:
                branch = self._branches[sequence][tuple(path[:-level])]
            else:
                branch = self._new_branch(sequence, path)
                self._branches[sequence][tuple(path)] = branch
            branches.append(branch)
        answers = self._ask(branches)
        guesses = Candidates.none(len(nodes), trees.num_candidates)
        for row, (branch, guess) in enumerate(zip(branches, answers, strict=True)):
            if guess is not None:
                self._write(guess, guesses, row)
                if proposing:
                    branch.append(guess)
        return guesses

    def adopt(self, trees: DraftTrees, adoptions: Sequence[Adoption]) -> None:
        for seq_index, _ in adoptions:
            sequence = trees.sequences[seq_index]
            context = self._contexts[sequence]
            verified = sequence.tokens[context.verified :]
            sent = trees.nodes.token[trees.likeliest_chain(seq_index)[1:]].tolist()
            branch = self._branches[sequence].get(tuple(verified))
            if branch is None or [guess.token for guess in branch.guesses[: len(sent)]] != sent:
                branch = self._new_branch(sequence, verified)  # another drafter made the proposal
                for token in sent:
                    branch.append(Guess(token))
            self._branches[sequence].clear()
            context.verified = len(sequence.tokens)
            context.tokens[branch.fork :] = branch.tail
            self._plugin.adopt(branch)

    @property
    def _name(self) -> str:
        return type(self._plugin).__name__

    def _ask(self, branches: list[Branch]) -> list[Guess | None]:
        returned = self._plugin.guess(branches)
        if not isinstance(returned, Iterable):
            raise SpeculatorError(f"{self._name}.guess returned {returned!r}; it must return a list of Guess")
        answers = list(returned)
        if len(answers) != len(branches):
            raise SpeculatorError(f"{self._name} gave {len(answers)} guesses for {len(branches)} branches")
        for answer in answers:
            if answer is not None and not hasattr(answer, "token"):
                raise SpeculatorError(f"{self._name} guessed {answer!r}; it must give Guess(token), or None")
        return answers

    def _new_branch(self, sequence: DraftSequence, path: list[int]) -> Branch:
        context = self._contexts[sequence]
        shared = 0
        for proposed, on_path in zip(context.tokens[context.verified :], path, strict=False):
            if proposed != on_path:
                break
            shared += 1
        return Branch(context, context.verified + shared, path[shared:])

    def _write(self, guess: Guess, guesses: Candidates, row: int) -> None:
        """Copies a plug-in's guess into a row, as plain numbers whatever kind it used."""
        token = self._token(guess.token)
        candidates = [self._token(candidate) for candidate in guess.candidates]
        # Candidates without scores keep their order.
        scores = dict(zip(candidates, [*map(float, guess.scores), *[0.0] * len(candidates)], strict=False))
        # A choice that is not among its own candidates scores just below them.
        own = scores.pop(token, min(scores.values(), default=1.0) - 1)
        ranked = [(token, own), *scores.items()][: guesses.tokens.shape[1]]
        guesses.tokens[row, : len(ranked)], guesses.scores[row, : len(ranked)] = zip(*ranked, strict=True)
        if guess.q is not None:
            guesses.q[row] = Sparse(list(map(self._token, guess.q.tokens)), list(map(float, guess.q.probabilities)))

    def _token(self, value: SupportsIndex) -> int:
        if not hasattr(value, "__index__") or not 0 <= operator.index(value) < self._vocab:
            raise SpeculatorError(f"{self._name} guessed {value}, which is no token id")
        return operator.index(value)
