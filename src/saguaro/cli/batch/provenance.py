"""What a stored result says about how it was made, so that a later run can tell whether it still holds."""

import contextlib
import hashlib
import json
import os
from functools import lru_cache
from pathlib import Path

from saguaro.chat.images import named_files
from saguaro.cli.batch.job import Flags, Job
from saguaro.cli.batch.line_settings import KNOWN_FIELDS, LENGTHS
from saguaro.config import Settings
from saguaro.json_types import JsonObject
from saguaro.text.files import read_text

# These decide who shares a cached prefix, and never change the text.
CACHE_FIELDS = ("cache_salt", "cache_prompt")
# The engine's settings that can change an answer, beside those in the name of the weights and in the flags' digest.
SETTINGS = ("max_model_len", "kv_cache_tokens", "coupling", "saguaro_c", "backend")


def job_digest(job: Job) -> str:
    """A result's `job`: a digest of the whole line and the flags."""
    return digest(job.row.fields, _flags_digest(job.flags, CACHE_FIELDS), *_image_digests(job))


def line_digest(job: Job) -> str:
    """It stays the same when the line's limit on tokens is raised."""
    lengths = (*LENGTHS, "n_predict") if job.is_openai else LENGTHS
    return digest(fields_without(job, (*lengths, *CACHE_FIELDS)), *_image_digests(job))


def _image_digests(job: Job) -> list[str]:
    """Of the files that a line names, so that a changed picture is answered again."""
    digests = []
    for path in named_files(job.given.get("messages"), job.flags.folder):
        with contextlib.suppress(OSError), open(path, "rb") as file:  # the job itself says why it cannot be read
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def made_with(job: Job) -> JsonObject:
    """A result's `made_with`. It keeps apart what may change between two runs and what may not."""
    return {"line": line_digest(job), "max_tokens": job.max_tokens, **shared_by_all(job.flags)}


def shared_by_all(flags: Flags) -> JsonObject:
    """The part of `made_with` that is the same for every result in a file."""
    settings = {name: getattr(flags.settings, name) for name in SETTINGS}
    return {"flags": _flags_digest(flags, ("max_tokens", *CACHE_FIELDS)), **settings}


def fields_without(job: Job, settings: tuple[str, ...]) -> JsonObject:
    """The job's line, less those settings. A field that is data stays, whatever its name."""
    fields = job.row.fields
    if job.is_openai and isinstance(fields["body"], dict):
        return fields | {"body": without(fields["body"], settings)}
    return without(fields, tuple(name for name in settings if name not in job.flags.data_fields))


def without(fields: JsonObject, names: tuple[str, ...]) -> JsonObject:
    return {name: value for name, value in fields.items() if name not in names}


@lru_cache
def _flags_digest(flags: Flags, left_out: tuple[str, ...]) -> str:
    template = flags.settings.chat_template
    if template and os.path.isfile(template):
        template = read_text(Path(template))
    sampling = without(flags.sampling, left_out)
    parts = (sampling, flags.raw, flags.system, flags.variables, template, flags.settings.allow_control_tokens)
    return digest(*parts, *sorted(flags.data_fields.intersection(KNOWN_FIELDS)))


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def weights_name(settings: Settings) -> str:
    """A digest of the model's files, then each setting that changes its numbers, as in "3f9a… quantization=int8"."""
    from saguaro.checkpoints.digest import content_digest
    from saguaro.launch.models import load_tokenizer, open_target

    checkpoint = open_target(settings)
    if settings.load_format == "dummy":
        words = ["dummy", "of", settings.model]
    else:
        checkpoint.fetch(before_download=lambda: load_tokenizer(checkpoint))
        words = [content_digest(checkpoint)]
    words += [f"lora{name and f':{name}'}={own.digest.hex()[:16]}" for name, own in checkpoint.adapters.items()]
    for name in ("quantization", "dtype", "kv_cache_dtype"):
        value = getattr(settings, name)
        if value not in (None, "none", "auto"):
            words.append(f"{name}={value}")
    return " ".join(words)
