"""Puts each call's result after it, in the calls' order. Most templates show no ids: order pairs them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from saguaro.chat.conversation import Message, is_plain_answer, merged
from saguaro.json_types import JsonObject

NO_RESULT = "[No result has come for this call]"


@dataclass
class _Call:
    given: JsonObject
    results: list[Message] = field(default_factory=list)

    @property
    def id(self) -> str:
        return "" if self.given.get("id") is None else str(self.given["id"])

    @property
    def name(self) -> str:
        return str(self.given["function"]["name"])


@dataclass
class _Step:
    """A message, with the calls that it makes."""

    messages: list[Message]  # several, if more text came between the calls and their results
    calls: list[_Call]


def paired(conversation: list[Message], is_finished: bool = True) -> list[Message]:
    """Each call then has one result, with the call's id and name. A result that answers no call stays where it is.

    Calls in the last message get no result unless that message `is_finished`.
    """
    messages: list[Message] = []
    names: dict[str, str] = {}  # of the tools that have been called, by the calls' ids
    numbers = itertools.count(1)
    for said, heard in _exchanges(conversation):
        steps = _steps(said, are_answered=any(message["role"] == "tool" for message in heard))
        calls = [call for step in steps for call in step.calls]
        names |= {call.id: call.name for call in calls if call.id}
        _give_results([message for message in heard if message["role"] == "tool"], calls, names)
        placed = {id(result) for call in calls for result in call.results}
        messages += [message for step in steps for message in _written(step, numbers)]
        messages += [_named(message, names) for message in heard if id(message) not in placed]
    if not is_finished and "tool_calls" in conversation[-1]:
        del messages[-len(conversation[-1]["tool_calls"]) :]
    return messages


def _exchanges(conversation: list[Message]) -> list[tuple[list[Message], list[Message]]]:
    """Each has what the model said in a row, and what came before it spoke again."""
    exchanges: list[tuple[list[Message], list[Message]]] = [([], [])]
    for message in conversation:
        if message["role"] == "assistant" and exchanges[-1][1]:
            exchanges.append(([], []))
        said, heard = exchanges[-1]
        (said if message["role"] == "assistant" else heard).append(message)
    return exchanges


def _steps(said: list[Message], are_answered: bool) -> list[_Step]:
    """What the model said between calls and their results belongs to the message with the calls."""
    steps: list[_Step] = []
    for message in said:
        if are_answered and is_plain_answer(message) and steps and steps[-1].calls:
            steps[-1].messages.append(message)
        else:
            steps.append(_Step([message], [_Call(call) for call in message.get("tool_calls", ())]))
    return steps


def _give_results(results: list[Message], calls: list[_Call], names: dict[str, str]) -> None:
    """By id, or else by the tool's name, or else in order."""
    by_id = _queues(calls, lambda call: call.id)
    others = []
    for result in results:
        if _id(result) and (own := by_id.get(_id(result))):
            # A call that has more results than one keeps them all.
            (own.popleft() if len(own) > 1 else own[0]).results.append(result)
        else:
            others.append(result)
    # An id that no call has is passed over only if there is one such result for each call.
    is_full_row = len(others) == len(results) == len(calls)
    by_name = _queues(calls, lambda call: call.name)
    in_order = deque(calls)
    for result in sorted(others, key=lambda result: _name(result) not in by_name):
        queue = by_name.get(_name(result), in_order)
        while queue and queue[0].results:
            queue.popleft()
        if queue and (not _id(result) or (_id(result) not in names and (is_full_row or not queue[0].id))):
            queue[0].results.append(result)


def _queues(calls: list[_Call], key: Callable[[_Call], str]) -> dict[str, deque[_Call]]:
    queues: dict[str, deque[_Call]] = {}
    for call in calls:
        queues.setdefault(key(call), deque()).append(call)
    return queues


def _written(step: _Step, numbers: Iterator[int]) -> Iterator[Message]:
    if not step.calls:
        yield from step.messages
        return
    ids = [call.id for call in step.calls]
    # Some templates look a result's tool up by its id.
    if len(set(ids) - {""}) < len(ids):
        ids = [f"call{next(numbers):05}" for _ in ids]
    calls = [call.given | {"id": key} for call, key in zip(step.calls, ids, strict=True)]
    yield merged(step.messages) | {"tool_calls": calls}
    for call, key in zip(step.calls, ids, strict=True):
        result = merged(call.results or [{"role": "tool", "content": NO_RESULT}])
        yield result | {"tool_call_id": key, "name": call.name}


def _named(message: Message, names: dict[str, str]) -> Message:
    name = message["role"] == "tool" and (_name(message) or names.get(_id(message)))
    return message | {"name": name} if name else message


def _id(result: Message) -> str:
    return str(result.get("tool_call_id", ""))


def _name(result: Message) -> str:
    return str(result.get("name") or result.get("tool_name") or "")
