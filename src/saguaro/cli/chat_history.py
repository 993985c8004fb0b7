"""The messages of a chat, and how many of them the model still gets to see."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from saguaro.chat.conversation import Message
from saguaro.json_types import Json


@dataclass(frozen=True)
class History:
    system: Message | None = None
    turns: tuple[tuple[Message, ...], ...] = ()  # each is a user's message and what followed it
    dropped: int = 0  # the oldest turns, which no longer fit the context

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        has_system = bool(messages) and messages[0]["role"] in ("system", "developer")
        turns: list[list[Message]] = []
        for message in messages[1:] if has_system else messages:
            if message["role"] == "user" or not turns:
                turns.append([])
            turns[-1].append(message)
        return cls(messages[0] if has_system else None, tuple(map(tuple, turns)))

    def messages(self, first_turn: int = 0) -> list[Message]:
        opening = [self.system] if self.system else []
        return opening + [message for turn in self.turns[first_turn:] for message in turn]

    def with_system(self, text: str | None) -> Self:
        return replace(self, system={"role": "system", "content": text} if text else None)

    def with_question(self, content: Json) -> Self:
        question = {"role": "user", "content": content}
        return replace(self, turns=(*self.turns, (question,)))

    def with_answer(self, answer: Message) -> Self:
        *earlier, last = self.turns
        return replace(self, turns=(*earlier, (*last, answer)))

    def without_last_answer(self) -> Self:
        *earlier, last = self.turns
        is_answered = len(last) > 1 and last[-1]["role"] == "assistant"
        return replace(self, turns=(*earlier, last[:-1])) if is_answered else self

    def shortened_until(self, fits: Callable[[list[Message]], bool]) -> Self:
        """Drops as few turns as it takes, and never the last."""
        if fits(self.messages(self.dropped)):
            return self
        last = len(self.turns) - 1
        dropped = bisect.bisect_left(range(last), True, self.dropped, key=lambda first: fits(self.messages(first)))
        return replace(self, dropped=dropped)
