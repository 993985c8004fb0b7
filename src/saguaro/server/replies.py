"""The shapes of replies. A whole reply and a streamed one are made from updates by the same code, so they agree."""

import itertools
import secrets
import time
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from saguaro.engine.intake import Request
from saguaro.engine.sequence import Sequence
from saguaro.results import Logprob, Stats, ratio
from saguaro.server import bodies
from saguaro.server.pump import Update
from saguaro.text.reply import THINK, ReplyParser
from saguaro.text.tokenizer import Tokenizer
from saguaro.text.transcript import Transcript

Json = dict[str, Any]


class Reply:
    ID, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, requests: list[Request], model: str, body: bodies.Generation, tokenizer: Tokenizer) -> None:
        self.sequences = [sequence for request in requests for sequence in request.sequences]
        self.streams = bool(body.stream)
        self._requests, self._tokenizer, self._timeline = requests, tokenizer, body.timeline
        self._usage_apart = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": f"{self.ID}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._unfinished = len(self.sequences)

    def whole(self, updates: list[Update]) -> Json:
        choices = [self._choice(update) for update in sorted(updates, key=lambda update: update.index)]
        return {
            **self._head,
            "object": self.WHOLE,
            "choices": choices,
            "usage": self._usage(),
            "metrics": self._metrics(),
        }

    def chunks(self, update: Update) -> Iterator[Json]:
        head: Json = {**self._head, "object": self.CHUNK} | ({"usage": None} if self._usage_apart else {})
        self._unfinished -= update.finished
        extras: Json = {} if self._unfinished else {"metrics": self._metrics()}
        if self._timeline:
            extras["timeline"] = _timeline(self.sequences[update.index], update)
        for choice in self._deltas(update):
            yield {**head, "choices": [choice], **extras}
            extras = {}
        if self._usage_apart and not self._unfinished:
            yield {**head, "choices": [], "usage": self._usage()}

    def _choice(self, update: Update) -> Json:
        raise NotImplementedError

    def _deltas(self, update: Update) -> list[Json]:
        return [self._choice(update)]

    def _ending(self, update: Update) -> Json:
        sequence = self.sequences[update.index]
        reasons = (sequence.finish_reason, sequence.stop_reason) if update.finished else (None, None)
        return {"index": update.index, "finish_reason": reasons[0], "stop_reason": reasons[1]}

    def _output_tokens(self) -> int:
        return sum(len(sequence.output) for sequence in self.sequences)

    def _usage(self) -> Json:
        firsts = [request.sequences[0] for request in self._requests]
        prompt, output = sum(len(first.prompt) for first in firsts), self._output_tokens()
        details = {"cached_tokens": sum(first.cached for first in firsts)}
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": details,
        }

    def _metrics(self) -> Json:
        stats = sum((request.result().stats for request in self._requests), Stats())
        return {
            "seed": self._requests[0].seed,
            "speculative_decoding": {
                "mean_acceptance_length": stats.tokens_per_round,
                "draft_acceptance_rate": ratio(stats.accepted_tokens, stats.drafted_tokens),
                "num_spec_steps": stats.rounds,
                "num_draft_tokens": stats.drafted_tokens,
                "num_accepted_draft_tokens": stats.accepted_tokens,
                **{
                    name: getattr(stats, name)
                    for name in ("cache_hits", "cache_misses", "draft_wait_s", "tokens_per_second")
                },
            },
        }

    def _name(self, token: int) -> str:
        """Part of a character is spelt out, so that different tokens keep different names."""
        own = self._tokenizer.token_bytes(token)
        try:
            return own.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)


class CompletionReply(Reply):
    def __init__(self, requests: list[Request], model: str, body: bodies.Completion, tokenizer: Tokenizer) -> None:
        super().__init__(requests, model, body, tokenizer)
        self._silent = body.max_tokens == 0
        echoes = [self._echo(request) if body.echo else ("", []) for request in requests]
        self._echoes = [echo for echo, request in zip(echoes, requests, strict=True) for _ in request.sequences]

    def _echo(self, request: Request) -> tuple[str, list[int]]:
        """The prompt's text, and where in it each token starts."""
        prompt = request.sequences[0].prompt
        # Special tokens that the tokenizer added are not in a prompt's text.
        hidden = request.text is not None and self._tokenizer.decode(prompt) != request.text
        transcript = Transcript(partial(self._tokenizer.decode, skip_special_tokens=hidden), [])
        for token in prompt:
            transcript.push(token)
        transcript.close()
        return request.text or transcript.text, transcript.starts

    def _choice(self, update: Update) -> Json:
        sequence, (echo, echo_starts) = self.sequences[update.index], self._echoes[update.index]
        is_first, places = update.tokens.start == 0, range(0) if self._silent else update.tokens
        choice = {**self._ending(update), "text": echo * is_first + update.text * (not self._silent), "logprobs": None}
        if self._silent:
            choice |= {"finish_reason": "length", "stop_reason": None}
        if sequence.params.logprobs is None:
            return choice
        rows = [*zip(sequence.prompt, sequence.prompt_logprobs, echo_starts, strict=False)] if is_first else []
        for place, start in zip(places, _starts(sequence, update), strict=False):
            rows.append((sequence.tokens[len(sequence.prompt) + place], sequence.logprobs[place], len(echo) + start))
        choice["logprobs"] = {
            "tokens": [self._name(token) for token, _, _ in rows],
            "token_logprobs": [top and top[token].logprob for token, top, _ in rows],
            "top_logprobs": [top and self._by_name(top) for _, top, _ in rows],
            "text_offset": [start for _, _, start in rows],
        }
        return choice

    def _by_name(self, top: dict[int, Logprob]) -> dict[str, float]:
        return {self._name(token): entry.logprob for token, entry in top.items()}

    def _output_tokens(self) -> int:
        return 0 if self._silent else super()._output_tokens()


class ChatReply(Reply):
    ID, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        requests: list[Request],
        model: str,
        body: bodies.ChatCompletion,
        tokenizer: Tokenizer,
        tools: Collection[str],
    ) -> None:
        super().__init__(requests, model, body, tokenizer)
        thinking = (requests[0].text or "").rstrip().endswith(THINK) and not self.sequences[0].params.structured_outputs
        self._parsers = [ReplyParser(tools, thinking) for _ in self.sequences]
        self._calls = [0] * len(self.sequences)
        self._one_call = body.parallel_tool_calls is False

    def _choice(self, update: Update) -> Json:
        choice = self._part(update)
        message = {"role": "assistant", "refusal": None, **choice.pop("delta")}
        for call in message.get("tool_calls", []):
            del call["index"]
        return {**choice, "message": {"content": None if "tool_calls" in message else "", **message}}

    def _deltas(self, update: Update) -> list[Json]:
        choice = self._part(update)
        if update.tokens.start:
            return [choice]
        # The openai client counts twice any logprobs that come in a choice's first chunk.
        opening = {
            "index": update.index,
            "delta": {"role": "assistant", "content": ""},
            "finish_reason": None,
            "logprobs": None,
        }
        return [opening, choice]

    def _part(self, update: Update) -> Json:
        index, sequence = update.index, self.sequences[update.index]
        parts = self._parsers[index].feed(update.text, update.finished)
        calls = [
            {"index": number, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
            for number, call in enumerate(parts.calls, self._calls[index])
            if not (number and self._one_call)
        ]
        self._calls[index] += len(parts.calls)
        # Clients differ in which name they read the reasoning under.
        delta = {
            "content": parts.answer,
            "reasoning": parts.reasoning,
            "reasoning_content": parts.reasoning,
            "tool_calls": calls,
        }
        choice = {
            **self._ending(update),
            "delta": {key: value for key, value in delta.items() if value},
            "logprobs": None,
        }
        if self._calls[index] and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        if sequence.params.logprobs is not None:
            choice["logprobs"] = {
                "content": [self._scored(sequence, place) for place in update.tokens],
                "refusal": None,
            }
        return choice

    def _scored(self, sequence: Sequence, place: int) -> Json:
        known = sequence.logprobs[place]

        def entry(token: int) -> Json:
            return {
                "token": self._name(token),
                "logprob": known[token].logprob,
                "bytes": list(self._tokenizer.token_bytes(token)),
            }

        top = sorted(known, key=lambda token: known[token].rank)[: sequence.params.logprobs]
        return {**entry(sequence.tokens[len(sequence.prompt) + place]), "top_logprobs": [entry(token) for token in top]}


def _starts(sequence: Sequence, update: Update) -> list[int]:
    """Where each of an update's tokens starts in the text. An end token has no text."""
    starts = sequence.transcript.starts[update.tokens.start : update.tokens.stop]
    return starts + [update.text_start + len(update.text)] * (len(update.tokens) - len(starts))


def _timeline(sequence: Sequence, update: Update) -> Json:
    round = update.round
    own = next((one for one in round.sequences if one.sequence == sequence.number), None)
    cuts = [0, *(max(0, start - update.text_start) for start in _starts(sequence, update)[1:]), len(update.text)]
    origins = ["hit" if own.hit else "miss"] * own.accepted if own else []
    return {
        "tokens": [
            {"text": update.text[start:end], "origin": origin}
            for (start, end), origin in zip(itertools.pairwise(cuts), [*origins, "bonus"], strict=False)
        ],
        "hit": own and own.hit,
        "verifier": [
            ["wait", round.asked_s, round.proposed_s],
            ["verify" if own else "prefill", round.proposed_s, round.verified_s],
        ],
        "speculator": [[step.kind, step.start_s, step.end_s] for step in round.draft_steps],
    }
