"""One entry of a file of prompts, whatever the file's format."""

from dataclasses import dataclass

from saguaro.errors import PromptError
from saguaro.json_types import JsonObject

# Text, or the messages of a conversation.
Prompt = str | list[JsonObject]


@dataclass(frozen=True)
class Row:
    place: str  # its file and the line on which it starts, for messages
    fields: JsonObject
    problem: str | None = None  # why it could not be read
    is_from_table: bool = False

    def prompt(self) -> Prompt:
        if self.problem:
            raise PromptError(self.problem)
        messages = self.fields.get("messages")
        if isinstance(messages, list):
            return messages
        text = self.fields.get("prompt")
        if not isinstance(text, str):
            raise PromptError('expected {"prompt": "..."} or {"messages": [...]}')
        if not text.strip():
            raise PromptError("the prompt is empty")
        return text
