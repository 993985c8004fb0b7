"""OpenAI's completions: POST /v1/completions."""

from typing import Any

from saguaro.cancellation import checkpoint
from saguaro.codec import fields, limits
from saguaro.codec.bodies import Many, Object
from saguaro.codec.choices import ChoicesReply, Generation, token_starts
from saguaro.codec.refusal import Refusal
from saguaro.codec.sampling import ServedModel
from saguaro.engine.input_processor import Prompt, Request
from saguaro.engine.stepper import Update
from saguaro.results import Logprob
from saguaro.text.infill import Infill
from saguaro.text.transcript import Transcript

_DEFAULT_TOKENS = 16  # as OpenAI has it


class Completion(Generation):
    UNSUPPORTED = fields.GENERATION

    prompt: str | Many[int] | Many[str] | Many[Many[int]]
    echo: bool | None = None
    logprobs: int | None = None
    best_of: int | None = None
    suffix: str | None = None


def prepare(body: Completion, model: ServedModel) -> "CompletionReply":
    if body.best_of not in (None, body.n or 1):
        raise Refusal(400, "best_of must equal n", "best_of")
    several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    prompts = [_as_asked(prompt, body, model) for prompt in prompts]
    asked = body.token_limit()
    # The engine always makes a token. Where none is wanted, the reply leaves it out.
    tokens = max(_DEFAULT_TOKENS, body.min_tokens or 0) if asked is None else asked or 1
    scoring = body.logprobs if body.echo and body.prompt_logprobs is None else body.prompt_logprobs
    params = body.params(model, n=body.n, max_tokens=tokens, logprobs=body.logprobs, prompt_logprobs=scoring)
    requests = model.requests(prompts, params, must_fit=asked)
    returned = sum(len(sequence.prompt) for request in requests for sequence in request.sequences)
    if body.return_token_ids and returned > limits.SCORES:
        raise Refusal(400, f"return_token_ids would give more than {limits.SCORES} ids", "return_token_ids")
    return CompletionReply(requests, body, model)


def _as_asked(prompt: str | list[int], body: Completion, model: ServedModel) -> Prompt:
    if body.suffix:
        if not isinstance(prompt, str) or body.echo:
            raise Refusal(400, "suffix needs a prompt that is text, and no echo", "suffix")
        return Infill(prompt, body.suffix)
    if isinstance(prompt, str) and body.add_special_tokens is False:
        return model.input_processor.tokenizer.encode(prompt, False, model.input_processor.max_length)
    return prompt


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
        if is_first:
            choice |= self._prompt_scores(update.index)
        if self.is_silent:
            choice |= {"finish_reason": "length", "stop_reason": None}
        if sequence.params.logprobs is None:
            return choice
        rows = [*zip(sequence.prompt, sequence.prompt_logprobs, echo_starts, strict=False)] if is_first and echo else []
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
