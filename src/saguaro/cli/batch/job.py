"""A job is one prompt, with what the command's flags and its own line say about it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, cast

from saguaro.cli.batch import openai_requests
from saguaro.cli.batch.line_settings import chat_options, check_raw, max_tokens_of, sampling_of
from saguaro.cli.batch.refused_fields import check_fields
from saguaro.config import Settings
from saguaro.json_types import Json, JsonObject
from saguaro.prompt_files.rows import Row
from saguaro.prompt_files.table_rows import is_everyday_word

if TYPE_CHECKING:
    from saguaro.engine.input_processor import InputProcessor, Request

# A result has these in its own form.
_NOT_CARRIED = ("prompt", "messages", "tools", "seed")


@dataclass(frozen=True, eq=False)
class Flags:
    """What the command line says about every prompt. A line's own fields win over it."""

    settings: Settings
    sampling: JsonObject
    raw: bool
    system: str | None
    variables: JsonObject | None  # for the chat template
    data_fields: frozenset[str] = frozenset()  # these are only carried, whatever their names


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
        fields = self.row.fields
        if self.is_openai:
            return {name: value for name, value in fields.items() if name not in openai_requests.ENVELOPE}
        used = set(_NOT_CARRIED) - self.flags.data_fields
        if isinstance(fields.get("messages"), list) and fields.get("prompt"):  # the messages are what is asked
            used.discard("prompt")
        return {name: value for name, value in fields.items() if name not in used}

    @cached_property
    def given(self) -> JsonObject:
        """What the line or its body says, other than by null or an empty cell, and other than as data."""
        if self.is_openai:
            body = self.row.fields["body"]
            return {name: value for name, value in body.items() if value is not None} if isinstance(body, dict) else {}
        blank = (None, "") if self.row.is_from_table else (None,)
        data = self.flags.data_fields
        return {name: value for name, value in self.row.fields.items() if value not in blank and name not in data}

    @property
    def max_tokens(self) -> int | None:
        """As the line or the flag gives it."""
        limit = max_tokens_of(self.given) or self.flags.sampling.get("max_tokens")
        return limit if isinstance(limit, int) else None

    @property
    def has_structured_outputs(self) -> bool:
        given = self.flags.sampling | self.given
        if "response_format" in given:
            return bool(given["response_format"] != {"type": "text"})
        return "structured_outputs" in given

    def request(self, input_processor: "InputProcessor") -> "Request":
        """Raises PromptError or OptionError if the line cannot be run."""
        row = openai_requests.as_plain_row(self.row) if self.is_openai else self.row
        fields = self.given
        sampling = self.flags.sampling | sampling_of(fields)
        if self.is_openai and openai_requests.is_completion(self.row):
            self._check_fields(is_chat=False)
            check_raw(fields)
            sampling.setdefault("max_tokens", openai_requests.COMPLETION_TOKENS)
            return input_processor.request(row.fields["prompt"], replace(input_processor.defaults, **sampling))
        params = replace(input_processor.defaults, **sampling)
        prompt = row.prompt()
        is_raw = isinstance(prompt, str) and (self.flags.raw or not input_processor.tokenizer.has_chat_template)
        self._check_fields(is_chat=not is_raw)
        options = chat_options(fields, self.flags.variables)
        system = fields.get("system") or self.flags.system
        if is_raw:
            check_raw(fields | {"system": system, "chat_template_kwargs": options["variables"]})
            return input_processor.request(cast(str, prompt), params)
        from saguaro.chat.template import Chat

        return input_processor.request(Chat(_messages(prompt, system), **options), params)

    def _check_fields(self, is_chat: bool) -> None:
        fields = self.given
        if self.row.is_from_table:  # where a column such as audio or grammar is data
            fields = {name: value for name, value in fields.items() if not is_everyday_word(name)}
        check_fields(fields, is_chat, is_body=self.is_openai)


def jobs_of(rows: list[Row], flags: Flags) -> list[Job]:
    openai_requests.warn_of_unread(rows)
    return [Job(index, row, flags) for index, row in enumerate(openai_requests.with_ids_checked(rows))]


def _messages(prompt: str | list[Json], system: Json) -> list[Json]:
    """A conversation keeps a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    has_system = any(isinstance(one, dict) and one.get("role") in ("system", "developer") for one in messages)
    if system and messages and not has_system:
        return [{"role": "system", "content": system}, *messages]
    return messages
