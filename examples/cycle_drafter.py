"""A whole drafter: it expects each token to be followed by whatever followed it last time."""

from collections.abc import Sequence

from saguaro.extend import Branch, Drafter, Guess


class CycleDrafter(Drafter):
    def guess(self, branches: Sequence[Branch]) -> list[Guess | None]:
        return [self._next_token(branch.tokens) for branch in branches]

    def _next_token(self, tokens: list[int]) -> Guess | None:
        for position in reversed(range(len(tokens) - 1)):
            if tokens[position] == tokens[-1]:
                return Guess(tokens[position + 1])
        return None
