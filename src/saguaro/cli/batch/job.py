"""A job is one prompt, with what the command's flags and its own line say about it."""

import difflib
import hashlib
import json
import logging
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from saguaro.cli.batch import openai_requests
from saguaro.cli.batch.line_settings import KNOWN_FIELDS, chat_options, sampling_of
from saguaro.config import Settings
from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.text.prompt_file import read_text
from saguaro.text.rows import Row

if TYPE_CHECKING:
    from saguaro.engine.intake import Intake, Request

logger = logging.getLogger(__name__)

# A result has these in its own form.
_NOT_CARRIED = ("prompt", "messages", "tools", "seed")
_LIKELY_MISSPELT = 0.88  # a ratio of difflib's


@dataclass(frozen=True)
class Flags:
    """What the command line says about every prompt. A line's own fields win over it."""

    settings: Settings
    sampling: JsonObject
    raw: bool
    system: str | None
    variables: JsonObject | None  # for the chat template

    @cached_property
    def digest(self) -> str:
        """A digest of every flag that decides a result, except for those that decide the weights."""
        template = self.settings.chat_template
        if template and os.path.isfile(template):
            template = read_text(Path(template))
        return _digest(
            self.sampling, self.raw, self.system, self.variables, template, self.settings.allow_control_tokens
        )


@dataclass(frozen=True, eq=False)
class Job:
    index: int
    row: Row
    flags: Flags

    @property
    def is_openai(self) -> bool:
        return openai_requests.is_request(self.row)

    @property
    def carried(self) -> JsonObject:
        """The line's fields that its result repeats."""
        used = openai_requests.ENVELOPE if self.is_openai else _NOT_CARRIED
        return {name: value for name, value in self.row.fields.items() if name not in used}

    @property
    def digest(self) -> str:
        """A digest of all that decides its result, except for the weights."""
        return _digest(self.row.fields, self.flags.digest)

    @property
    def digest_in_version_1(self) -> str | None:
        """That version read only the prompt of a line, and had no system message."""
        flags = self.flags
        settings = self.flags.settings
        fields = self.row.fields
        if flags.system is not None:
            return None
        prompt = fields["messages"] if isinstance(fields.get("messages"), list) else fields.get("prompt")
        model = (settings.model, settings.revision, settings.quantization, settings.chat_template)
        return _digest(prompt, *model, flags.sampling, flags.raw, flags.variables)

    def request(self, intake: "Intake") -> "Request":
        """Raises PromptError or OptionError if the line cannot be run."""
        row = openai_requests.as_plain_row(self.row) if self.is_openai else self.row
        fields = {name: value for name, value in row.fields.items() if value is not None}
        sampling = self.flags.sampling | sampling_of(fields)
        if self.is_openai and openai_requests.is_completion(self.row):
            sampling.setdefault("max_tokens", openai_requests.COMPLETION_TOKENS)
            return intake.request(fields["prompt"], replace(intake.defaults, **sampling))
        params = replace(intake.defaults, **sampling)
        prompt = row.prompt()
        options = chat_options(fields, self.flags.variables)
        system = fields.get("system") or self.flags.system
        if isinstance(prompt, str) and (self.flags.raw or not intake.tokenizer.has_chat_template):
            if system or options.get("tools"):
                raise PromptError("a system message or tools need a chat template, and this prompt is raw text")
            return intake.request(prompt, params)
        from saguaro.chat.template import Chat

        return intake.request(Chat(_messages(prompt, system), **options), params)


def jobs_of(rows: list[Row], flags: Flags) -> list[Job]:
    _warn_of_misspellings(rows)
    openai_requests.warn_of_unread(rows)
    return [Job(index, row, flags) for index, row in enumerate(openai_requests.with_ids_checked(rows))]


def _messages(prompt: str | list[Json], system: Json) -> list[Json]:
    """A conversation keeps a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    has_system = any(isinstance(one, dict) and one.get("role") in ("system", "developer") for one in messages)
    if system and messages and not has_system:
        return [{"role": "system", "content": system}, *messages]
    return messages


def _warn_of_misspellings(rows: list[Row]) -> None:
    """Any field is legal, so a misspelt setting would be carried along without a word."""
    first_places = {name: row.place for row in reversed(rows) for name in row.fields if name not in KNOWN_FIELDS}
    for name, place in first_places.items():
        for meant in difflib.get_close_matches(name.lower(), KNOWN_FIELDS, n=1, cutoff=_LIKELY_MISSPELT):
            logger.warning("%s: %r is only carried to the result; did you mean %r?", place, name, meant)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
