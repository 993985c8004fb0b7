"""Writes lines in OpenAI's batch format: {"id": ..., "custom_id": ..., "response": {...}, "error": null}."""

import secrets
import time
from typing import TYPE_CHECKING

from saguaro.cli.batch.job import Job
from saguaro.cli.batch.openai_requests import is_completion
from saguaro.json_types import JsonObject
from saguaro.results import CompletionOutput, Logprob, RequestOutput

if TYPE_CHECKING:
    from saguaro.engine.input_processor import Request
    from saguaro.engine.sequence import Sequence
    from saguaro.text.tokenizer import Tokenizer


def answered(job: Job, request: "Request", tokenizer: "Tokenizer") -> JsonObject:
    result = request.result()
    if is_completion(job.row):
        prefix = "cmpl"
        kind = "text_completion"
        choices = list(map(_text_choice, result.outputs, request.sequences))
    else:
        prefix = "chatcmpl"
        kind = "chat.completion"
        top = request.sequences[0].params.logprobs
        choices = [_chat_choice(output, top, tokenizer) for output in result.outputs]
    body = {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": job.flags.settings.model,
        "choices": choices,
        "usage": _usage(result),
    }
    return _line(job, {"status_code": 200, "request_id": f"req_{secrets.token_hex(12)}", "body": body}, None)


def failed(job: Job, error: JsonObject) -> JsonObject:
    return _line(job, None, error)


def _line(job: Job, response: JsonObject | None, error: JsonObject | None) -> JsonObject:
    custom_id = job.row.fields.get("custom_id")
    return {"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": custom_id, "response": response, "error": error}


def _usage(result: RequestOutput) -> JsonObject:
    read = len(result.prompt_token_ids)
    written = sum(len(output.token_ids) for output in result.outputs)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": result.num_cached_tokens},
    }


def _chat_choice(output: CompletionOutput, top: int | None, tokenizer: "Tokenizer") -> JsonObject:
    assert output.message is not None
    message = output.message | {"refusal": None}
    reason = output.finish_reason
    if "tool_calls" in message:
        message["content"] = message["content"] or None
        reason = "tool_calls" if reason == "stop" else reason
    choice: JsonObject = {"index": output.index, "message": message, "finish_reason": reason, "logprobs": None}
    if output.logprobs is not None:
        content = []
        for token, known in zip(output.token_ids, output.logprobs, strict=True):
            ranked = sorted(known.items(), key=lambda item: item[1].rank)
            likeliest = [_scored(other, entry, tokenizer) for other, entry in ranked[:top]]
            content.append(_scored(token, known[token], tokenizer) | {"top_logprobs": likeliest})
        choice["logprobs"] = {"content": content, "refusal": None}
    return choice


def _scored(token: int, entry: Logprob, tokenizer: "Tokenizer") -> JsonObject:
    return {"token": entry.decoded_token, "logprob": entry.logprob, "bytes": list(tokenizer.token_bytes(token))}


def _text_choice(output: CompletionOutput, sequence: "Sequence") -> JsonObject:
    choice: JsonObject = {"index": output.index, "text": output.text, "finish_reason": output.finish_reason}
    if output.logprobs is None:
        return choice | {"logprobs": None}
    chosen = [known[token] for token, known in zip(output.token_ids, output.logprobs, strict=True)]
    # An end token has no text, and a stop string may have been cut off.
    starts = (sequence.transcript.starts + [len(output.text)] * len(chosen))[: len(chosen)]
    logprobs = {
        "tokens": [entry.decoded_token for entry in chosen],
        "token_logprobs": [entry.logprob for entry in chosen],
        "top_logprobs": [{one.decoded_token: one.logprob for one in known.values()} for known in output.logprobs],
        "text_offset": [min(start, len(output.text)) for start in starts],
    }
    return choice | {"logprobs": logprobs}
