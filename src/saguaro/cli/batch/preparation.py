"""Turns a job into the engine's requests. Whatever a line says in OpenAI's words, the server's codec reads.

This brings in the engine and pydantic, so it is imported only once a job is to run.
"""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

from saguaro.chat.images import with_files_read
from saguaro.cli.batch import openai_lines
from saguaro.cli.batch.job import Job
from saguaro.cli.batch.line_settings import KNOWN_FIELDS, check_fields, check_raw, max_tokens_of, sampling_of
from saguaro.codec import chat_completions, completions
from saguaro.codec.bodies import Many
from saguaro.codec.choices import ChoicesReply
from saguaro.codec.refusal import Refusal
from saguaro.codec.sampling import ResponseFormat, ServedModel
from saguaro.engine.input_processor import InputProcessor, Request
from saguaro.engine.sequence import Sequence
from saguaro.engine.stepper import Update
from saguaro.errors import OptionError
from saguaro.json_types import Json, JsonObject

logger = logging.getLogger(__name__)

# Fields of a body that do not change the answer, and one that the codec reads under another name.
_NO_WARNING = ("user", "metadata", "store", "service_tier", "prompt_cache_key", "repeat_penalty")


@dataclass(frozen=True, eq=False)
class Prepared:
    job: Job
    requests: list[Request]  # several only for a completion with a list of prompts
    reply: ChoicesReply | None = None  # of a job in OpenAI's batch format

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for request in self.requests for sequence in request.sequences]

    @property
    def is_answered(self) -> bool:
        return all(sequence.finish_reason not in (None, "abort") for sequence in self.sequences)

    def result(self) -> JsonObject:
        """The fields of its line in the results, once it is answered."""
        if self.reply is None:
            result = self.requests[0].result()
            return asdict(result) | {"stats": result.stats.as_dict()}
        updates = [Update.of(sequence, index) for index, sequence in enumerate(self.sequences)]
        return openai_lines.result_line(self.job.row, self.reply.whole(updates))


class _PlainLine(chat_completions.ToolConversation):
    """OpenAI's fields in a line that is not in its batch format."""

    tools: Many[Any] | None = None  # in any shape that `LLM.chat` takes
    response_format: ResponseFormat | None = None


def prepare(job: Job, input_processor: InputProcessor) -> Prepared:
    """Raises PromptError or OptionError if the line cannot be run."""
    try:
        if job.is_openai:
            reply = _reply(job, input_processor)
            return Prepared(job, reply.requests, reply)
        return Prepared(job, [_plain_request(job, input_processor)])
    except Refusal as refusal:
        raise OptionError(refusal.message) from None


def _reply(job: Job, input_processor: InputProcessor) -> ChoicesReply:
    openai_lines.check_envelope(job.row)
    body = dict(job.given)
    own_limit = max_tokens_of(body)  # as it was written, so that the codec refuses a bad one
    body["max_completion_tokens"] = job.max_tokens if own_limit is None else own_limit
    flags = {name: value for name, value in job.flags.sampling.items() if name not in body}
    if "response_format" in body:
        flags.pop("structured_outputs", None)
    if isinstance(name := body.get("model"), str) and name and name in input_processor.adapters:
        flags["lora_name"] = name
    model = ServedModel(job.flags.settings.model, input_processor, replace(input_processor.defaults, **flags))
    if openai_lines.is_completion(job.row):
        check_raw(body)
        return completions.prepare(completions.Completion.read(body), model)
    chat = chat_completions.ChatCompletion.read(body)
    chat.messages = _messages(chat.messages, job)
    variables = {name: value for name, value in (job.flags.variables or {}).items() if name not in body}
    chat.chat_template_kwargs = variables | (chat.chat_template_kwargs or {})
    return chat_completions.prepare(chat, model)


def _plain_request(job: Job, input_processor: InputProcessor) -> Request:
    prompt = job.row.prompt()
    is_raw = isinstance(prompt, str) and (job.flags.raw or not input_processor.tokenizer.has_chat_template)
    check_fields(job.given, job.row.is_from_table, is_chat=not is_raw)
    # To a program that wrote the file, an empty text may have meant none.
    line = _PlainLine.read({name: job.given[name] for name in KNOWN_FIELDS if job.given.get(name, "") != ""})
    line.chat_template_kwargs = (job.flags.variables or {}) | (line.chat_template_kwargs or {})
    sampling = job.flags.sampling | sampling_of(job.given)
    if line.response_format:
        sampling["structured_outputs"] = line.response_format.wanted() or job.given.get("structured_outputs")
    params = replace(input_processor.defaults, **sampling)
    chat = line.chat(_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, job))
    if isinstance(prompt, str) and is_raw:
        check_raw(job.given | {"system": job.system, "chat_template_kwargs": chat.variables})
        return input_processor.request(prompt, params)
    return input_processor.request(chat, params)


def _messages(given: list[Json], job: Job) -> list[Json]:
    """With its image files read. A conversation keeps a system message of its own."""
    messages: list[Json] = with_files_read(given, job.flags.folder)
    has_system = any(isinstance(one, dict) and one.get("role") in ("system", "developer") for one in messages)
    if job.system and messages and not has_system:
        return [{"role": "system", "content": job.system}, *messages]
    return messages


def warn_of_unread(jobs: list[Job]) -> None:
    unread = {name for job in jobs if job.is_openai for name in job.given}.difference(KNOWN_FIELDS, _NO_WARNING)
    for body in (chat_completions.ChatCompletion, completions.Completion):
        unread = unread.difference(body.model_fields, body.UNSUPPORTED)
    if unread:
        logger.warning("These fields of a body are not read: %s.", ", ".join(sorted(unread)[:8]))
