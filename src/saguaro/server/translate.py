"""From the body of an HTTP request to the engine's requests, and the shape of their reply."""

import json
from dataclasses import replace
from typing import Any

from saguaro.engine.intake import Chat, Intake, Prompt, Request
from saguaro.request import SamplingParams
from saguaro.sampling.grammar import as_lark, json_rule
from saguaro.server import bodies, limits
from saguaro.server.refusal import Refusal
from saguaro.server.replies import ChatReply, CompletionReply

_COMPLETION_TOKENS = 16  # OpenAI's default


def completion(body: bodies.Completion, intake: Intake, model: str) -> CompletionReply:
    if body.suffix:
        raise Refusal(400, "suffix is not supported", "suffix")
    if body.best_of not in (None, body.n or 1):
        raise Refusal(400, "best_of must equal n", "best_of")
    several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    # The engine always makes a token. Where none is wanted, the reply leaves it out.
    tokens = max(_COMPLETION_TOKENS, body.min_tokens or 0) if body.max_tokens is None else body.max_tokens or 1
    scoring = body.logprobs if body.echo else None
    params = _params(body, intake, _structure(body), max_tokens=tokens, logprobs=body.logprobs, prompt_logprobs=scoring)
    return CompletionReply(_requests(intake, prompts, params, body.max_tokens), model, body, intake.tokenizer)


def chat(body: bodies.ChatCompletion, intake: Intake, model: str) -> ChatReply:
    if body.functions:
        raise Refusal(400, "functions is not supported; use tools", "functions")
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    tools, required = _offered(body)
    structure = _structure(body)
    if tools and (required or (structure and "json" in structure)):
        structure = {"grammar": _call_grammar(tools, None if required else structure)}
    # A grammar holds from the first token, which leaves no room to reason.
    variables: dict[str, Any] = {"enable_thinking": False} if structure else {}
    variables |= body.chat_template_kwargs or {}
    if tools:
        variables["tools"] = [tool.model_dump(exclude_none=True) for tool in tools]
    tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params = _params(
        body, intake, structure, max_tokens=tokens, logprobs=body.top_logprobs or 0 if body.logprobs else None
    )
    requests = _requests(intake, [Chat(body.messages, variables)], params, tokens)
    return ChatReply(requests, model, body, intake.tokenizer, {tool.function.name for tool in tools})


def _params(body: bodies.Generation, intake: Intake, structure: dict[str, Any] | None, **more: Any) -> SamplingParams:
    given = {name: getattr(body, name) for name in bodies.Sampling.model_fields} | more
    given |= {"structured_outputs": structure, "stop": body.stop or None}
    if body.top_p == 0:  # OpenAI allows it, for the likeliest token alone
        given["top_p"] = 1e-9
    params = replace(intake.defaults, **{name: value for name, value in given.items() if value is not None})
    if params.structured_outputs and len(as_lark(params.structured_outputs)) > limits.SCHEMA_CHARACTERS:
        raise Refusal(400, f"the schema is longer than {limits.SCHEMA_CHARACTERS} characters", "response_format")
    return params


def _requests(intake: Intake, prompts: list[Prompt], params: SamplingParams, asked: int | None) -> list[Request]:
    if len(prompts) * params.n > limits.SEQUENCES:
        raise Refusal(400, f"the prompts times n make more than {limits.SEQUENCES} sequences", "prompt")
    requests = intake.requests(prompts, [params] * len(prompts))
    longest = max(len(request.sequences[0].prompt) for request in requests)
    if longest + (asked or 0) > intake.max_length:
        message = (
            f"the context holds {intake.max_length} tokens, but the prompt has {longest} and max_tokens is {asked}"
        )
        raise Refusal(400, message, "max_tokens", "context_length_exceeded")
    return requests


def _structure(body: bodies.Generation) -> dict[str, Any] | None:
    if body.guided_json is not None:
        raise Refusal(400, "guided_json is not supported; use response_format", "guided_json")
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return dict(SamplingParams(structured_outputs=body.structured_outputs).structured_outputs or {}) or None
    schema = (wanted.json_schema or wanted).content
    if schema is None and wanted.type == "json_schema":
        raise Refusal(400, "response_format needs its schema under json_schema.schema", "response_format")
    return {"json": {"type": "object"} if schema is None else schema}


def _offered(body: bodies.ChatCompletion) -> tuple[list[bodies.Tool], bool]:
    """The tools that the model may call, and whether it must call one."""
    tools, choice = {tool.function.name: tool for tool in body.tools or []}, body.tool_choice
    if isinstance(choice, bodies.SomeTools):
        chosen, required = choice.allowed_tools.tools, choice.allowed_tools.mode == "required"
    elif isinstance(choice, bodies.Tool):
        chosen, required = [choice], True
    else:
        chosen, required = [] if choice == "none" else list(tools.values()), choice == "required"
    if (required and not chosen) or any(tool.function.name not in tools for tool in chosen):
        raise Refusal(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
    return [tools[tool.function.name] for tool in chosen], required


def _call_grammar(tools: list[bodies.Tool], answer: dict[str, Any] | None) -> str:
    """One call, or else the answer if one is allowed."""
    choices, rules = [], []
    for index, tool in enumerate(tools):
        opening = f'{{"name": {json.dumps(tool.function.name)}, "arguments": '
        choices.append(f'{json.dumps(opening)} arguments_{index} "}}"')
        parameters = tool.function.parameters or {"additionalProperties": False}
        rules.append(f"arguments_{index}: {json_rule({**parameters, 'type': 'object'})}")
    if answer is not None:
        # The tag keeps a call from starting like the answer, which the grammar's lexer could not tell apart.
        choices = [f'"<tool_call>" {choice}' for choice in choices] + ["answer"]
        rules.append(f"answer: {json_rule(answer['json'])}")
    return "\n".join([f"start: {' | '.join(choices)}", *rules])
