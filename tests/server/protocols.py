"""One conversation through each protocol's official client. Every reply is brought to the same few fields."""

import json
from typing import Any, NamedTuple

import anthropic
import ollama
import openai


class Heard(NamedTuple):
    text: str
    reasoning: str
    calls: list  # of names and arguments
    is_cut_short: bool
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None = None
    turn: Any = None  # as the client would send it back

    @property
    def said(self):
        return self[:6]


class ChatCompletions:
    OVERFLOW = openai.BadRequestError, "maximum context length is 1024 tokens"

    def __init__(self, url):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def ask(self, history, stream=False, tools=(), schema=None, max_tokens=200, think=None):
        request = {"model": "tiny", "messages": history, "temperature": 0, "max_tokens": max_tokens}
        if tools:
            request["tools"] = [{"type": "function", "function": tool} for tool in tools]
        if schema:
            request["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        if think is False:
            request["reasoning_effort"] = "none"
        if stream:
            with self.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
                list(events)
                reply = events.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**request)
        [choice], usage = reply.choices, reply.usage
        message = choice.message
        return Heard(
            message.content or "",
            getattr(message, "reasoning", ""),
            [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []],
            choice.finish_reason == "length",
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
            message,
        )

    def with_results(self, turn, result):
        return [turn, *({"role": "tool", "tool_call_id": call.id, "content": result} for call in turn.tool_calls)]


class Responses(ChatCompletions):
    def ask(self, history, stream=False, tools=(), schema=None, max_tokens=200, think=None):
        request = {"model": "tiny", "input": history, "temperature": 0, "max_output_tokens": max_tokens}
        request["tools"] = [{"type": "function", **tool} for tool in tools]
        if schema:
            request["text"] = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
        if think is False:
            request["reasoning"] = {"effort": "none"}
        reply = self._streamed(request) if stream else self.client.responses.create(**request)
        openai.types.responses.Response.model_validate(reply.to_dict(warnings=False))
        return Heard(
            reply.output_text,
            "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content),
            [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"],
            reply.status == "incomplete",
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            reply.output,
        )

    def _streamed(self, request):
        """The deltas, the finished items and the last event must all tell the same."""
        with self.client.responses.stream(**request) as stream:
            events = list(stream)
        reply = events[-1].response
        assert [event.sequence_number for event in events] == list(range(len(events)))
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert [item.id for item in done] == [item.id for item in reply.output]
        for item in done:
            deltas = [event.delta for event in events if event.type.endswith("delta") and event.item_id == item.id]
            assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        return reply

    def with_results(self, turn, result):
        calls = [item for item in turn if item.type == "function_call"]
        return [*turn, *({"type": "function_call_output", "call_id": one.call_id, "output": result} for one in calls)]


class Messages:
    OVERFLOW = anthropic.BadRequestError, r"prompt is too long: \d{4} tokens > 1023 maximum"

    def __init__(self, url):
        self.client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def ask(self, history, stream=False, tools=(), schema=None, max_tokens=200, think=None):
        request = {"model": "tiny", "messages": history, "extra_body": {"temperature": 0}, "max_tokens": max_tokens}
        request["tools"] = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in tools
        ]
        if schema:
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        if think is False:
            request["thinking"] = {"type": "disabled"}
        if stream:
            with self.client.messages.stream(**request) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**request)
            anthropic.types.Message.model_validate(reply.to_dict())
        calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
        assert (reply.stop_reason == "tool_use") == bool(calls)
        assert all(block.signature for block in reply.content if block.type == "thinking")
        return Heard(
            "".join(block.text for block in reply.content if block.type == "text"),
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            calls,
            reply.stop_reason == "max_tokens",
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.output_tokens,
            reply.usage.cache_read_input_tokens,
            reply.content,
        )

    def with_results(self, turn, result):
        calls = [block for block in turn if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": result} for call in calls]
        return [{"role": "assistant", "content": turn}, {"role": "user", "content": results}]


class Ollama:
    OVERFLOW = ollama.ResponseError, "maximum context length is 1024 tokens"

    def __init__(self, url):
        self.client = ollama.Client(url, trust_env=False)

    def ask(self, history, stream=False, tools=(), schema=None, max_tokens=200, think=None):
        reply = self.client.chat(
            "tiny",
            history,
            tools=[{"type": "function", "function": tool} for tool in tools],
            format=schema,
            think=think,
            options={"temperature": 0, "num_predict": max_tokens},
            stream=stream,
        )
        *_, last = parts = list(reply) if stream else [reply]
        assert [part.done for part in parts].count(True) == last.done == 1
        message = ollama.Message(
            role="assistant",
            content="".join(part.message.content for part in parts),
            thinking="".join(part.message.thinking or "" for part in parts),
            tool_calls=[call for part in parts for call in part.message.tool_calls or []],
        )
        return Heard(
            message.content,
            message.thinking,
            [(call.function.name, call.function.arguments) for call in message.tool_calls],
            last.done_reason == "length",
            last.prompt_eval_count,
            last.eval_count,
            turn=message,
        )

    def with_results(self, turn, result):
        return [turn, *({"role": "tool", "tool_name": one.function.name, "content": result} for one in turn.tool_calls)]


PROTOCOLS = [ChatCompletions, Responses, Messages, Ollama]
