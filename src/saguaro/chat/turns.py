"""Brings a conversation's roles into an order that its template takes."""

import itertools

from saguaro.chat.capabilities import Capabilities
from saguaro.chat.conversation import Message, is_plain_answer, merged, reasoning_of
from saguaro.chat.splices import Splices

RESULT_TAGS = ("<tool_response>", "</tool_response>")


def fit_turns(conversation: list[Message], capabilities: Capabilities, splices: Splices) -> list[Message]:
    if any(message["role"] == "system" for message in conversation[1:]) and not capabilities.shows_system_anywhere:
        conversation = with_one_system_message(conversation)
    if not capabilities.takes_empty_answers:
        conversation = [message for message in conversation if not _is_empty_answer(message)]
    conversation = _with_user_first(conversation, capabilities)
    shows_system = (
        capabilities.shows_system if conversation[-1]["role"] == "user" else capabilities.shows_system_to_the_end
    )
    if conversation[0]["role"] == "system" and not shows_system:
        end = 2 if conversation[1:] and conversation[1]["role"] == "user" else 1
        conversation = [merged(conversation[:end]) | {"role": "user"}, *conversation[end:]]
    conversation = _with_runs_merged(conversation, capabilities)
    if any(message["role"] == "tool" for message in conversation) and not capabilities.takes_user_after_result:
        conversation = _with_answers_after_results(conversation, splices.blank(capabilities.answer_ending or ""))
    return conversation


def with_one_system_message(conversation: list[Message]) -> list[Message]:
    """The leading ones are merged. A later one stays where it is, as the user's words."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", conversation))
    rest = [one | {"role": "user"} if one["role"] == "system" else one for one in conversation[len(leading) :]]
    return [merged(leading), *rest] if leading else rest


def _with_user_first(conversation: list[Message], capabilities: Capabilities) -> list[Message]:
    """An empty message of the user's opens the conversation, where the template needs one."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", conversation))
    rest = conversation[len(leading) :]
    is_missing = not any(map(_is_users_own, rest)) and not (conversation and capabilities.takes_no_user)
    is_late = bool(rest) and rest[0]["role"] != "user" and not capabilities.takes_answer_first
    return [*leading, {"role": "user", "content": ""}, *rest] if is_missing or is_late else conversation


def _with_runs_merged(conversation: list[Message], capabilities: Capabilities) -> list[Message]:
    """Merges what one side says in a row, where the template would refuse or garble it."""
    runs: list[list[Message]] = []
    for message in conversation:
        before = runs[-1][-1] if runs else {"role": None}
        follows_user = message["role"] == before["role"] == "user" and capabilities.needs_alternation
        follows_answer = message["role"] == "assistant" and is_plain_answer(before)
        if follows_user or (follows_answer and not capabilities.takes_answers_in_a_row):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [merged(run) for run in runs]


def _with_answers_after_results(conversation: list[Message], blank: str) -> list[Message]:
    """The template wants an answer between a result and the user's next words. It gets one that leaves no text."""
    fitted = conversation[:1]
    for before, message in itertools.pairwise(conversation):
        if (before["role"], message["role"]) == ("tool", "user"):
            fitted.append({"role": "assistant", "content": blank})
        fitted.append(message)
    return fitted


def _is_users_own(message: Message) -> bool:
    return message["role"] == "user" and not message["content"].lstrip().startswith(RESULT_TAGS[0])


def _is_empty_answer(message: Message) -> bool:
    return is_plain_answer(message) and not (message["content"] or reasoning_of(message))
