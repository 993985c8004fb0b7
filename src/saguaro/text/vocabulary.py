"""A tokenizer's table, in a form that can travel: what a draft and its target must agree on."""

import msgspec

from saguaro.errors import ModelError


class Vocabulary(msgspec.Struct, frozen=True):
    tokens: dict[int, str]
    added: frozenset[int]

    def check_draft(self, draft: "Vocabulary", name: str) -> None:
        """Ordinary tokens must agree. Added tokens may differ: the draft only guesses them badly."""
        for token in sorted((self.tokens.keys() - self.added) | (draft.tokens.keys() - draft.added)):
            ours, theirs = self.tokens.get(token), draft.tokens.get(token)
            if ours != theirs:
                raise ModelError(
                    f"the tokenizer of the draft {name} differs from the target's: token {token} is "
                    f"{ours!r:.80} in the target and {theirs!r:.80} in the draft"
                )
