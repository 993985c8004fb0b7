"""From the bytes of a body to its model. Its size is known from counting, before any object is made."""

import json
import string
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from saguaro.codec import limits
from saguaro.codec.bodies import Body
from saguaro.codec.refusal import Refusal

_Body = TypeVar("_Body", bound=Body)
# A piece of a body that has only these is taken for part of an image. Some writers of JSON escape a slash.
_BASE64 = (string.ascii_letters + string.digits + "+/-_\\").encode()
_PIECE_BYTES = 4096


def parse_body(model: type[_Body], raw: bytes) -> _Body:
    _check_shape(raw if len(raw) <= limits.BODY_BYTES else _without_images(raw))
    try:
        content = json.loads(raw.decode("utf-8-sig"), parse_float=_read_float)
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON in UTF-8: {error!s:.200}") from None
    return model.read(content)


def _without_images(raw: bytes) -> bytes:
    """It looks at a piece at a time, so that other threads can run meanwhile."""
    kept = bytearray()
    for start in range(0, len(raw), _PIECE_BYTES):
        piece = raw[start : start + _PIECE_BYTES]
        # A backslash at either end may belong to an escaped quote.
        if piece.translate(None, _BASE64) or piece.endswith(b"\\") or kept.endswith(b"\\"):
            kept += piece
        if len(kept) > limits.BODY_BYTES:
            raise Refusal(413, f"the body is larger than {limits.BODY_BYTES >> 20} MiB without its images")
    return bytes(kept)


def _read_float(digits: str) -> float:
    """Floats are the slowest part of JSON to read. Other threads can run at each call of a Python function."""
    return float(digits)


def _check_shape(raw: bytes) -> None:
    """A JSON parser has no such limits, and would hold Python's lock while it built millions of lists."""
    # Without its escapes, a body's quotes open and close strings in turn.
    codes = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    opens = (outside == ord("[")) | (outside == ord("{"))
    closes = (outside == ord("]")) | (outside == ord("}"))
    brackets = opens[opens | closes]
    if np.cumsum(2 * brackets.astype(np.int8) - 1, dtype=np.int32).max(initial=0) > limits.NESTING:
        raise Refusal(400, f"the body is nested more than {limits.NESTING} deep")
    colons = outside == ord(":")
    commas = outside == ord(",")
    _check_counts("the body has", *(int(np.count_nonzero(found)) for found in (opens, colons, commas)))


def check_calls(messages: Iterable[object]) -> None:
    """One message may hold many calls. Their arguments are JSON in a string, which the body's counts did not see."""
    calls = []
    for message in messages:
        match message:
            case {"tool_calls": [*own]}:
                calls += own
            case {"function_call": function}:
                calls.append({"function": function})
    if len(calls) > limits.MESSAGES:
        raise Refusal(400, f"there are more than {limits.MESSAGES} calls of tools")
    texts = []
    for call in calls:
        match call:
            case {"function": {"arguments": str(text)}}:
                texts.append(text)
    # Marks inside their strings count too, since a call that was cut short may leave a string open.
    joined = "".join(texts)
    containers = joined.count("[") + joined.count("{")
    _check_counts("the calls' arguments have", containers, joined.count(":"), joined.count(","))


def _check_counts(subject: str, containers: int, keys: int, values: int) -> None:
    for what, count, limit in (
        ("objects and arrays", containers, limits.CONTAINERS),
        ("keys", keys, limits.KEYS),
        ("values", values, limits.VALUES),
    ):
        if count > limit:
            raise Refusal(400, f"{subject} more than {limit} {what}")
