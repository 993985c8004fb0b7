"""A job is one prompt, with what the command's flags and its own line say about it."""

import difflib
import itertools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from saguaro.cli.batch import openai_lines
from saguaro.cli.batch.line_settings import KNOWN_FIELDS, int_if_whole, max_tokens_of
from saguaro.config import Settings
from saguaro.errors import OptionError
from saguaro.json_types import Json, JsonObject
from saguaro.prompt_files.rows import Row
from saguaro.prompt_files.table_rows import is_everyday_word

# A result has these in its own form.
_NOT_CARRIED = ("prompt", "messages", "tools", "seed")

logger = logging.getLogger(__name__)

_LIKELY_MISSPELT = 0.88  # a ratio of difflib's
_MAX_NAMES_CHECKED = 500


@dataclass(frozen=True, eq=False)
class Flags:
    """What the command line says about every prompt. A line's own fields win over it."""

    settings: Settings
    sampling: JsonObject
    raw: bool
    system: str | None
    variables: JsonObject | None  # for the chat template
    data_fields: frozenset[str] = frozenset()  # these are only carried, whatever their names
    folder: Path = Path()  # from which the paths of images start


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


def check_roles(jobs: Sequence[Job], setting_fields: Collection[str]) -> None:
    """Says where it is in doubt whether a field is a setting or data. `setting_fields` are named as settings."""
    plain = [job for job in jobs if not job.is_openai]
    if not plain:
        return
    flags = plain[0].flags
    if both := sorted(flags.data_fields.intersection(setting_fields)):
        raise OptionError(f"{both[0]} cannot be both a --data-field and a --setting-field")
    first_places = {name: job.row.place for job in reversed(plain) for name in job.given}
    settings = [name for name in KNOWN_FIELDS if name in first_places and name not in ("prompt", "messages")]
    flagged = {*flags.sampling, *(["system"] if flags.system else [])}
    for name in settings:
        if plain[0].row.is_from_table and is_everyday_word(name) and name in flagged and name not in setting_fields:
            raise OptionError(
                f"the table has a column {name}, and --{name} is given too. If the column is data, add "
                f"--data-field {name}; if its cells are to win over the flag, add --setting-field {name}"
            )
    if settings:
        logger.info("Taken as settings: %s. --data-field NAME only carries one to the results.", ", ".join(settings))
    _warn_of_misspellings({name: place for name, place in first_places.items() if name not in KNOWN_FIELDS})


def _warn_of_misspellings(places: dict[str, str]) -> None:
    """Any field is legal, so a misspelt setting would be carried along without a word."""
    for name, place in itertools.islice(places.items(), _MAX_NAMES_CHECKED):
        for meant in difflib.get_close_matches(name.lower(), KNOWN_FIELDS, n=1, cutoff=_LIKELY_MISSPELT):
            logger.warning("%s: %r is only carried to the result; did you mean %r?", place, name, meant)
