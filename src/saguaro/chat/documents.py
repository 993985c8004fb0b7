"""Fits a request's documents to the template, which shows only some of a document's fields, or none."""

from collections.abc import Mapping

from saguaro.chat.capabilities import Capabilities
from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject

_KNOWN_KEYS = ("doc_id", "title")


def fit_documents(documents: Json, capabilities: Capabilities) -> list[JsonObject]:
    """The fields that the template would drop go at the head of the text."""
    if not isinstance(documents, list | tuple) or not all(isinstance(one, str | Mapping) for one in documents):
        raise PromptError('documents must be a list of texts, or of objects such as {"title": ..., "text": ...}')
    if not capabilities.shows_in_document("text"):
        raise PromptError("this model's chat template has no place for documents; put their text in a message")
    given = [{"text": one} if isinstance(one, str) else dict(one) for one in documents]
    if capabilities.shows_in_document("any_other_key"):
        return given
    shown = {"text", *filter(capabilities.shows_in_document, _KNOWN_KEYS)}
    fitted = []
    for number, document in enumerate(given, 1):
        lines = [f"{key}: {value}" for key, value in document.items() if key not in shown]
        text = "\n".join([*lines, str(document.get("text", ""))])
        fitted.append({"doc_id": number, "title": ""} | document | {"text": text})
    return fitted
