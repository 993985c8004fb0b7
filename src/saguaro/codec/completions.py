"""OpenAI's completions: POST /v1/completions."""

from typing import Any

from saguaro.cancellation import checkpoint
from saguaro.codec import fields, limits
from saguaro.codec.bodies import Many, Object
from saguaro.codec.choices import ChoicesReply, Generation, token_starts
from saguaro.codec.refusal import Refusal
from saguaro.codec.sampling import ServedModel
from saguaro.engine.input_processor import Request
from saguaro.engine.stepper import Update
from saguaro.results import Logprob
from saguaro.text.transcript import Transcript

_DEFAULT_TOKENS = 16  # as OpenAI has it


class Completion(Generation):
    UNSUPPORTED = fields.COMPLETIONS

    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    echo: bool | None = None
    logprobs: int | None = None
    best_of: int | None = None


def prepare(body: Completion, model: ServedModel) -> "CompletionReply":
    if body.best_of not in (None, body.n or 1):
        raise Refusal(400, "best_of must equal n", "best_of")
    several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    asked = body.token_limit()
    # The engine always makes a token. Where none is wanted, the reply leaves it out.
    tokens = max(_DEFAULT_TOKENS, body.min_tokens or 0) if asked is None else asked or 1
    scoring = body.logprobs if body.echo else None
    params = body.params(model, n=body.n, max_tokens=tokens, logprobs=body.logprobs, prompt_logprobs=scoring)
    requests = model.requests(prompts, params, must_fit=asked)
    returned = sum(len(sequence.prompt) for request in requests for sequence in request.sequences)
    if body.return_token_ids and returned > limits.SCORES:
        raise Refusal(400, f"return_token_ids would give more than {limits.SCORES} ids", "return_token_ids")
    return CompletionReply(requests, body, model)


class CompletionReply(ChoicesReply):
    ID = "cmpl"
    WHOLE = CHUNK = "text_completion"

    def __init__(self, requests: list[Request], body: Completion, model: ServedModel) -> None:
        super().__init__(requests, body, model)
        self.is_silent = body.token_limit() == 0
        echoes = [self._echo(request) if body.echo else ("", []) for request in requests]
        self._echoes = [echo for echo, request in zip(echoes, requests, strict=True) for _ in request.sequences]

    def is_costly(self, update: Update) -> bool:
        scores_prompt = self.sequences[update.index].params.prompt_logprobs is not None
        return update.tokens.start == 0 and (scores_prompt or bool(self._returns_ids))

    def _echo(self, request: Request) -> tuple[str, list[int]]:
        """The prompt's text, and where in it each token starts."""
        prompt = request.sequences[0].prompt
        # Special tokens that the tokenizer added are not in a prompt's text.
        hidden = request.text is not None and self._tokenizer.decode(prompt) != request.text
        transcript = Transcript(self._tokenizer.decoder(skip_special_tokens=hidden), [])
        for token in prompt:
            checkpoint()
            transcript.push(token)
        transcript.close()
        return request.text or transcript.text, transcript.starts

    def _choice(self, update: Update) -> Object:
        sequence, (echo, echo_starts) = self.sequences[update.index], self._echoes[update.index]
        is_first, places = update.tokens.start == 0, range(0) if self.is_silent else update.tokens
        choice = {
            **self._ending(update),
            "text": echo * is_first + update.text * (not self.is_silent),
            "logprobs": None,
        }
        choice |= self._token_ids(update.index, places)
        if self._returns_ids and is_first:
            choice["prompt_token_ids"] = sequence.prompt
        if self.is_silent:
            choice |= {"finish_reason": "length", "stop_reason": None}
        if sequence.params.logprobs is None:
            return choice
        rows = [*zip(sequence.prompt, sequence.prompt_logprobs, echo_starts, strict=False)] if is_first else []
        for place, start in zip(places, token_starts(sequence, update), strict=False):
            rows.append((sequence.tokens[len(sequence.prompt) + place], sequence.logprobs[place], len(echo) + start))
        choice["logprobs"] = {
            "tokens": [self._logprobs.name(token) for token, _, _ in rows],
            "token_logprobs": [top and top[token].logprob for token, top, _ in rows],
            "top_logprobs": [top and self._by_name(top) for _, top, _ in rows],
            "text_offset": [start for _, _, start in rows],
        }
        return choice

    def _by_name(self, top: dict[int, Logprob]) -> dict[str, float]:
        return {self._logprobs.name(token): entry.logprob for token, entry in top.items()}
