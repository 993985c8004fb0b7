"""A job is one prompt, with what the command's flags and its own line say about it."""

from dataclasses import dataclass
from functools import cached_property

from saguaro.cli.batch import openai_lines
from saguaro.cli.batch.line_settings import int_if_whole, max_tokens_of
from saguaro.config import Settings
from saguaro.json_types import Json, JsonObject
from saguaro.prompt_files.rows import Row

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
        return openai_lines.is_request(self.row)

    @property
    def carried(self) -> JsonObject:
        """The line's fields that its result repeats."""
        fields = self.row.fields
        if self.is_openai:
            return {name: value for name, value in fields.items() if name not in openai_lines.ENVELOPE}
        used = set(_NOT_CARRIED) - self.flags.data_fields
        if isinstance(fields.get("messages"), list) and fields.get("prompt"):  # the messages are what is asked
            used.discard("prompt")
        return {name: value for name, value in fields.items() if name not in used}

    @cached_property
    def given(self) -> JsonObject:
        """What the line or its body says, other than by null or an empty cell, and other than as data."""
        if self.is_openai:
            body = self.row.fields["body"]
            fields = body if isinstance(body, dict) else {}
        else:
            fields = {name: value for name, value in self.row.fields.items() if name not in self.flags.data_fields}
        blank = (None, "") if self.row.is_from_table else (None,)
        return {name: int_if_whole(value) for name, value in fields.items() if value not in blank}

    @property
    def system(self) -> Json:
        return self.given.get("system") or self.flags.system

    @property
    def max_tokens(self) -> int | None:
        """As the line or the flag gives it."""
        predicted = self.given.get("n_predict") if self.is_openai else None  # a negative one sets no limit
        limits = (max_tokens_of(self.given), predicted, self.flags.sampling.get("max_tokens"))
        return next((limit for limit in limits if isinstance(limit, int) and limit >= 0), None)

    @property
    def has_structured_outputs(self) -> bool:
        given = self.flags.sampling | self.given
        if "response_format" in given:
            return bool(given["response_format"] != {"type": "text"})
        return "structured_outputs" in given


def jobs_of(rows: list[Row], flags: Flags) -> list[Job]:
    return [Job(index, row, flags) for index, row in enumerate(openai_lines.with_ids_checked(rows))]
