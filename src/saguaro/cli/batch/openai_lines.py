"""The lines of OpenAI's batch format, around the bodies that codec/ reads and writes.

A request is {"custom_id": ..., "method": "POST", "url": ..., "body": {...}}.
A result is {"id": ..., "custom_id": ..., "response": {...}, "error": null}.
"""

import secrets
from dataclasses import replace

from saguaro.errors import PromptError
from saguaro.json_types import JsonObject
from saguaro.prompt_files.rows import Row

ENVELOPE = ("custom_id", "method", "url", "body")
_CHAT_URL = "/v1/chat/completions"
_COMPLETION_URL = "/v1/completions"


def is_request(row: Row) -> bool:
    has_prompt = "prompt" in row.fields or "messages" in row.fields
    return not has_prompt and "body" in row.fields and ("custom_id" in row.fields or "url" in row.fields)


def is_completion(row: Row) -> bool:
    return _url(row) == _COMPLETION_URL


def check_envelope(row: Row) -> None:
    if row.problem:
        raise PromptError(row.problem)
    if row.fields.get("method", "POST") != "POST":
        raise PromptError("method must be POST")
    if _url(row) not in (_CHAT_URL, _COMPLETION_URL):
        raise PromptError(f"url must be {_CHAT_URL} or {_COMPLETION_URL}, not {row.fields['url']!r:.80}")
    if not isinstance(row.fields["body"], dict):
        raise PromptError("body must be a JSON object")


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


def result_line(row: Row, body: JsonObject | None = None, error: JsonObject | None = None) -> JsonObject:
    return {
        "id": f"batch_req_{secrets.token_hex(12)}",
        "custom_id": row.fields.get("custom_id"),
        "response": body and {"status_code": 200, "request_id": f"req_{secrets.token_hex(12)}", "body": body},
        "error": error,
    }


def _url(row: Row) -> str:
    """Azure's files leave out the /v1."""
    return "/v1" + str(row.fields.get("url", _CHAT_URL)).removeprefix("/v1")
