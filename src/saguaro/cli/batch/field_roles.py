"""Tells a line's settings from the data that it only carries, and says so wherever that is in doubt."""

import difflib
import itertools
import logging
from collections.abc import Collection, Sequence

from saguaro.cli.batch.job import Job
from saguaro.cli.batch.line_settings import KNOWN_FIELDS
from saguaro.errors import OptionError
from saguaro.prompt_files.table_rows import is_everyday_word

logger = logging.getLogger(__name__)

_LIKELY_MISSPELT = 0.88  # a ratio of difflib's
_MAX_NAMES_CHECKED = 500


def check_roles(jobs: Sequence[Job], setting_fields: Collection[str]) -> None:
    """`setting_fields` are those that the user has said are settings."""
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
