"""Reads lines in OpenAI's batch format: {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}."""

import logging
from dataclasses import replace

from saguaro.cli.batch.line_settings import KNOWN_FIELDS
from saguaro.cli.batch.refused_fields import CHECKED_FIELDS
from saguaro.errors import PromptError
from saguaro.prompt_files.rows import Row

logger = logging.getLogger(__name__)

ENVELOPE = ("custom_id", "method", "url", "body")
COMPLETION_TOKENS = 16  # OpenAI's default length
_CHAT_URL = "/v1/chat/completions"
_COMPLETION_URL = "/v1/completions"
# Fields of a body that do not change the answer. The command names the model.
_HARMLESS = ("model", "user", "metadata", "store", "stream", "stream_options", "service_tier", "prompt_cache_key")


def is_request(row: Row) -> bool:
    has_prompt = "prompt" in row.fields or "messages" in row.fields
    return not has_prompt and "body" in row.fields and ("custom_id" in row.fields or "url" in row.fields)


def is_completion(row: Row) -> bool:
    return _url(row) == _COMPLETION_URL


def as_plain_row(row: Row) -> Row:
    """The request's body has the same fields as any other line."""
    body = row.fields["body"]
    if row.problem:
        raise PromptError(row.problem)
    if row.fields.get("method", "POST") != "POST":
        raise PromptError("method must be POST")
    if _url(row) not in (_CHAT_URL, _COMPLETION_URL):
        raise PromptError(f"url must be {_CHAT_URL} or {_COMPLETION_URL}, not {row.fields['url']!r:.80}")
    if not isinstance(body, dict):
        raise PromptError("body must be a JSON object")
    if not is_completion(row):
        if not isinstance(body.get("messages"), list):
            raise PromptError("body needs a list of messages")
        return Row(row.place, body)
    match body.get("prompt"):
        case [str() | list() as prompt] | (str() | [int(), *_] as prompt):
            return Row(row.place, body | {"prompt": prompt})
    raise PromptError("body needs one prompt, as text or as token ids")


def with_ids_checked(rows: list[Row]) -> list[Row]:
    """Results are matched to requests by custom_id, so a line fails if it has none of its own."""
    checked = []
    first_places: dict[str, str] = {}
    is_batch = any(map(is_request, rows))
    for row in rows:
        if is_batch and row.problem:  # it could not be read, but its failure has the shape of the other results
            row = replace(row, fields={"custom_id": None, "body": None})
        elif is_request(row):
            name = row.fields.get("custom_id")
            if not isinstance(name, str | int):
                row = replace(row, problem="custom_id is missing, or is no text")
            elif str(name) in first_places:
                row = replace(row, problem=f"custom_id {name!r:.80} is also that of {first_places[str(name)]}")
            else:
                first_places[str(name)] = row.place
        checked.append(row)
    return checked


def warn_of_unread(rows: list[Row]) -> None:
    bodies = [row.fields["body"] for row in rows if is_request(row)]
    names = {name for body in bodies if isinstance(body, dict) for name in body}
    if unread := names.difference(KNOWN_FIELDS, _HARMLESS, CHECKED_FIELDS):
        logger.warning("These fields of a body are not read: %s.", ", ".join(sorted(unread)[:8]))


def _url(row: Row) -> str:
    """Azure's files leave out the /v1."""
    return "/v1" + str(row.fields.get("url", _CHAT_URL)).removeprefix("/v1")
