"""An assistant's message may hold a reply's text as the model wrote it, with the marks of its reasoning and calls."""

from saguaro.chat.blocks import as_message
from saguaro.chat.capabilities import Capabilities
from saguaro.chat.controls import ControlTokens
from saguaro.chat.conversation import Message, is_plain_answer, normalize, reasoning_of
from saguaro.chat.formats import Format, ThinkingMarks
from saguaro.chat.parser import parse
from saguaro.chat.quoting import Quoting
from saguaro.chat.reading import Reading


def taken_apart(conversation: list[Message], reading: Reading, capabilities: Capabilities) -> list[Message]:
    """Reads such a text into reasoning, answer and calls, where the template cannot take it as it is."""
    own = reading.format
    fitted = list(conversation)
    for place, message in enumerate(conversation):
        text = message["content"]
        has_result = place + 1 < len(conversation) and conversation[place + 1]["role"] == "tool"
        has_calls = has_result and own.opening in text and not capabilities.shows_lone_results
        has_framing = own.header is not None and text.startswith(own.header[0])
        if is_plain_answer(message) and (has_calls or has_framing):
            parts = as_message(parse(reading, text))
            for call in parts.get("tool_calls", ()):
                del call["id"]  # it is random, and the results do not know it
            fitted[place] = message | normalize([parts])[0]
    return fitted


def with_own_marks(message: Message, own: Format, controls: ControlTokens) -> Message:
    """Unmasks them. Templates cut a text at a mark of reasoning, so one that it only mentions stays text."""
    if message["role"] != "assistant" or own.framing:
        return message
    text = controls.unmask(message["content"])
    end = 0 if reasoning_of(message) else reasoning_end(text, own.thinking)
    of_calls = [tag for tag in own.tags if tag not in own.thinking.opening + own.thinking.closing]
    thought, rest = message["content"][:end], message["content"][end:]
    return message | {"content": controls.unmask_tags(thought, own.tags) + controls.unmask_tags(rest, of_calls)}


def reasoning_end(text: str, thinking: ThinkingMarks) -> int:
    """Where the reasoning that a text starts with ends, or 0. Its opening may have been in the prompt."""
    thought, closing, rest = text.partition(thinking.closing)
    quoting = Quoting()
    quoting.feed(thought)
    if text.lstrip().startswith(thinking.opening) or (closing and not quoting.is_mention(rest[:2])):
        return len(thought + closing)
    return 0
