"""For limits.py: each field whose size a client chooses, with the largest size that the server lets in.

An input that is small and costly has no such limit. Its case is ten times the size at which the cost shows.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from saguaro.codec import limits

CONTEXT = 8192
# Most cases have a vocabulary that keeps the passes cheap. The other is as large as any model's.
SMALL_VOCAB, LARGE_VOCAB = 512, limits.BIASES
TEXT = limits.BODY_BYTES - 1024
SCHEMA = limits.SCHEMA_CHARACTERS - 1024
# Of one object in a schema. Users write far fewer.
PROPERTIES = 2048
OPTIONAL_PROPERTIES = 1000
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = (
    "{{ tools | default([]) | tojson }}{{ documents | default([]) | tojson }}{% for m in messages %}<s>{{ m.content }}"
    "{{ m.tool_calls | default('') }}</s>{% endfor %}"
)

Body = dict[str, Any]


class Case(NamedTuple):
    path: str
    field: str
    limit: int
    make: Callable[[int, str], Body]  # from a size, and a word that keeps the server's caches from helping
    vocab: int = SMALL_VOCAB

    def body(self, size: int, repeat: int) -> Body:
        return BASES[self.path] | self.make(size, f"w{repeat}")


def write_model(folder: Path, vocab: int) -> None:
    """One narrow layer of random weights, with a token for each byte."""
    import tokenizers
    import transformers

    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<s>", "</s>"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=vocab,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=CONTEXT,
        eos_token_id=257,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def text(size: int) -> str:
    return ("a <s> 7" * (size // 7 + 1))[:size]


def user(content: Any) -> list[Body]:
    return [{"role": "user", "content": content}]


def record(names: list[str], are_required: bool = True) -> Body:
    properties = {name: {"type": "integer"} for name in names}
    return {"type": "object", "properties": properties, "required": names if are_required else []}


def names(count: int, word: str) -> list[str]:
    return [f"{word}_{index:05}" for index in range(count)]


def schema(size: int, word: str) -> Body:
    """Of about this many characters, in wide objects."""
    every = names(size // 48, word)
    records = [record(every[start : start + PROPERTIES]) for start in range(0, len(every), PROPERTIES)]
    return {"type": "object", "properties": {f"r{index}": one for index, one in enumerate(records)}}


def with_definitions(size: int, word: str, define: Callable[[Body], Body]) -> Body:
    """Each definition is made from a reference to the next."""
    definitions = {f"d{index}": define({"$ref": f"#/$defs/d{index + 1}"}) for index in range(size)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{size}": {"type": "object", "title": word}}}


def chained(size: int, word: str) -> Body:
    return with_definitions(size, word, lambda following: {"type": "object", "properties": {"a": following}})


def all_ofs(size: int, word: str) -> Body:
    return with_definitions(size, word, lambda following: {"allOf": [following]})


def doubling(size: int, word: str) -> Body:
    """Written out, each definition is twice as large as the next."""

    def define(following: Body) -> Body:
        both = {"allOf": [following, {"type": "object"}]}
        return {"type": "object", "properties": {"a": both, "b": both}}

    return with_definitions(size, word, define)


def rules(size: int, word: str) -> str:
    chain = "".join(f'r{index}: "a" r{index + 1}\n' for index in range(size))
    return f'start: r0\n{chain}r{size}: "{word}"'


def lenient(content: Body) -> Body:
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": content, "strict": False}}}


def forced_call(parameters: Body) -> Body:
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"tools": [tool], "tool_choice": "required"}


def stops(size: int) -> list[str]:
    return [f"{index:02}".ljust(limits.STOP_CHARACTERS, "a") for index in range(size)]


def functions(size: int, word: str) -> list[Body]:
    return [{"name": f"{word}_{index}", "parameters": {"type": "object"}} for index in range(size)]


def tools(size: int, word: str) -> list[Body]:
    return [{"type": "function", "function": function} for function in functions(size, word)]


def calling(size: int, arguments: str) -> list[Body]:
    calls = [{"id": str(index), "function": {"name": "f", "arguments": arguments}} for index in range(size)]
    return [{"role": "assistant", "tool_calls": calls}]


COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
MESSAGES, COUNT, INPUT_TOKENS = "/v1/messages", "/v1/messages/count_tokens", "/v1/responses/input_tokens"
BASES: dict[str, Body] = {
    COMPLETIONS: {"prompt": "a", "max_tokens": 1},
    CHAT: {"messages": HELLO, "max_tokens": 1},
    RESPONSES: {"input": "a", "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
    COUNT: {"messages": HELLO},
    INPUT_TOKENS: {},
    "/api/chat": {"messages": HELLO, "options": {"num_predict": 1}},
    "/api/generate": {"prompt": "a", "options": {"num_predict": 1}},
    "/api/show": {},
    "/tokenize": {},
    "/detokenize": {},
}
PARTS = limits.CONTAINERS - 16
FITTING = CONTEXT - 64

# fmt: off
CASES = [
    *(Case(path, "model", TEXT, lambda n, w: {"model": text(n)}) for path in (CHAT, RESPONSES, MESSAGES, "/api/show")),
    Case(COMPLETIONS, "unknown: keys", limits.KEYS - 16, lambda n, w: dict.fromkeys(map(str, range(n)), 0)),
    Case(COMPLETIONS, "unknown: arrays", PARTS, lambda n, w: {"other": [[]] * n}),
    Case(COMPLETIONS, "unknown: numbers", limits.VALUES - 512, lambda n, w: {"other": [0.5] * n}),
    Case(COMPLETIONS, "prompt: text that fits", FITTING, lambda n, w: {"prompt": w + text(n)}),
    Case(COMPLETIONS, "prompt: text", TEXT, lambda n, w: {"prompt": text(n)}),
    Case(COMPLETIONS, "prompt: ids", limits.VALUES - 16, lambda n, w: {"prompt": [7] * n}),
    Case(COMPLETIONS, "prompt: many", limits.SEQUENCES, lambda n, w: {"prompt": [text(64)] * n}),
    Case(COMPLETIONS, "n, with a full context", limits.SAMPLES,
         lambda n, w: {"n": n, "prompt": text(FITTING), "repetition_penalty": 1.1}),
    Case(COMPLETIONS, "prompts times n, full", limits.SEQUENCES,
         lambda n, w: {"n": n // 8, "prompt": [text(FITTING)] * 8}),
    Case(COMPLETIONS, "echo, 20 logprobs", FITTING,
         lambda n, w: {"prompt": text(n), "echo": True, "logprobs": 20}, LARGE_VOCAB),
    Case(COMPLETIONS, "echo times n", limits.SCORES // 21 // 64,
         lambda n, w: {"prompt": [7] * n, "n": 64, "echo": True, "logprobs": 20}),
    Case(COMPLETIONS, "logit_bias", limits.BIASES,
         lambda n, w: {"logit_bias": dict.fromkeys(range(n), 1)}, LARGE_VOCAB),
    Case(COMPLETIONS, "logit_bias, n of 128", limits.BIASES,
         lambda n, w: {"logit_bias": dict.fromkeys(range(n), 1), "n": limits.SAMPLES}, LARGE_VOCAB),
    Case(COMPLETIONS, "stop, n of 128", limits.STOPS, lambda n, w: {"stop": stops(n), "n": limits.SAMPLES}),
    Case(COMPLETIONS, "stop times prompts", 120, lambda n, w: {"stop": stops(limits.STOPS), "prompt": ["a"] * n}),
    Case(COMPLETIONS, "stop_token_ids", limits.STOPS, lambda n, w: {"stop_token_ids": list(range(n))}),
    Case(COMPLETIONS, "structured_outputs", SCHEMA, lambda n, w: {"structured_outputs": {"json": schema(n, w)}}),
    Case(COMPLETIONS, "guided_json", SCHEMA, lambda n, w: {"guided_json": schema(n, w)}),
    Case(COMPLETIONS, "guided_json: required", PROPERTIES, lambda n, w: {"guided_json": record(names(n, w))}),
    Case(COMPLETIONS, "guided_json: optional", OPTIONAL_PROPERTIES,
         lambda n, w: {"guided_json": record(names(n, w), are_required=False)}),
    Case(COMPLETIONS, "json_schema", SCHEMA, lambda n, w: {"json_schema": schema(n, w)}),
    Case(COMPLETIONS, "guided_regex", SCHEMA, lambda n, w: {"guided_regex": w + "[ab]" * (n // 4)}),
    Case(COMPLETIONS, "guided_choice", SCHEMA, lambda n, w: {"guided_choice": [f"{w}{i:06}" for i in range(n // 12)]}),
    Case(COMPLETIONS, "guided_grammar", SCHEMA, lambda n, w: {"guided_grammar": f'start: "{w}"' + ' "ab"' * (n // 5)}),
    Case(COMPLETIONS, "grammar", SCHEMA, lambda n, w: {"grammar": f'root ::= "{w}"' + ' "ab"' * (n // 5)}),
    Case(COMPLETIONS, "costly: chained $defs", 10_000, lambda n, w: {"guided_json": chained(n, w)}),
    Case(COMPLETIONS, "costly: allOfs", 20_000, lambda n, w: {"guided_json": all_ofs(n, w)}),
    Case(COMPLETIONS, "costly: doubling $defs", 220, lambda n, w: {"guided_json": doubling(n, w)}),
    Case(COMPLETIONS, "costly: Lark rules", 40_000, lambda n, w: {"guided_grammar": rules(n, w)}),
    Case(CHAT, "costly: chained, not strict", 10_000, lambda n, w: lenient(chained(n, w))),
    Case(CHAT, "costly: doubling, not strict", 220, lambda n, w: lenient(doubling(n, w))),
    Case(CHAT, "costly: chained, in a tool", 10_000, lambda n, w: forced_call(chained(n, w))),
    Case(CHAT, "costly: doubling, in a tool", 220, lambda n, w: forced_call(doubling(n, w))),
    Case(CHAT, "messages", limits.MESSAGES, lambda n, w: {"messages": HELLO * n}),
    Case(CHAT, "messages: text", TEXT, lambda n, w: {"messages": user(text(n))}),
    Case(CHAT, "messages: parts", PARTS, lambda n, w: {"messages": user([{"type": "text", "text": "a"}] * n)}),
    Case(CHAT, "messages: calls", limits.MESSAGES, lambda n, w: {"messages": calling(n, "{}")}),
    Case(CHAT, "arguments: arrays", PARTS, lambda n, w: {"messages": calling(1, '{"a": [' + "[]," * n + "0]}")}),
    Case(CHAT, "arguments: numbers", limits.VALUES,
         lambda n, w: {"messages": calling(1, '{"a": [' + "0," * n + "0]}")}),
    Case(CHAT, "tools", limits.TOOLS, lambda n, w: {"tools": tools(n, w)}),
    Case(CHAT, "tools, required", limits.TOOLS, lambda n, w: {"tools": tools(n, w), "tool_choice": "required"}),
    Case(CHAT, "tool_choice", limits.TOOLS, lambda n, w: {"tools": tools(n, w), "tool_choice": {
        "type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools(n, w)}}}),
    Case(CHAT, "response_format", SCHEMA, lambda n, w: {"response_format": {
        "type": "json_schema", "json_schema": {"schema": schema(n, w), "strict": False}}}),
    Case(CHAT, "documents", limits.MESSAGES, lambda n, w: {"documents": [{"text": "a"}] * n}),
    Case(CHAT, "chat_template_kwargs", limits.TEMPLATE_VARIABLES,
         lambda n, w: {"chat_template_kwargs": dict.fromkeys(map(str, range(n)), "a")}),
    Case(RESPONSES, "instructions", TEXT, lambda n, w: {"instructions": text(n)}),
    Case(RESPONSES, "input: text", TEXT, lambda n, w: {"input": text(n)}),
    Case(RESPONSES, "input: items", limits.MESSAGES, lambda n, w: {"input": HELLO * n}),
    Case(RESPONSES, "input: parts", PARTS, lambda n, w: {"input": user([{"text": "a"}] * n)}),
    Case(RESPONSES, "tools", limits.TOOLS, lambda n, w: {"tools": [{"type": "custom", **f} for f in functions(n, w)]}),
    Case(RESPONSES, "input: references", limits.MESSAGES, lambda n, w: {"input": [{"id": w}] * n}),
    Case(RESPONSES, "metadata, streamed", limits.VALUES - 512,
         lambda n, w: {"metadata": {"a": [0] * n}, "stream": True}),
    Case(RESPONSES, "include", limits.VALUES - 512, lambda n, w: {"include": ["a"] * n}),
    Case(RESPONSES, "text", SCHEMA, lambda n, w: {"text": {"format": {"type": "json_schema", "schema": schema(n, w)}}}),
    Case(MESSAGES, "system", TEXT, lambda n, w: {"system": text(n)}),
    Case(MESSAGES, "messages", limits.MESSAGES, lambda n, w: {"messages": HELLO * n}),
    Case(MESSAGES, "messages: results", limits.MESSAGES,
         lambda n, w: {"messages": user([{"type": "tool_result"}] * n)}),
    Case(MESSAGES, "costly: results", PARTS, lambda n, w: {"messages": user([{"type": "tool_result"}] * n)}),
    Case(MESSAGES, "costly: results, ten times", 10 * PARTS,
         lambda n, w: {"messages": user([{"type": "tool_result"}] * n)}),
    Case(MESSAGES, "costly: calls", PARTS,
         lambda n, w: {"messages": [{"role": "assistant", "content": [{"type": "tool_use"}] * n}]}),
    Case(MESSAGES, "costly: blocks of a result", PARTS,
         lambda n, w: {"messages": user([{"type": "tool_result", "content": [{"type": "other"}] * n}])}),
    Case(MESSAGES, "tools", limits.TOOLS, lambda n, w: {"tools": functions(n, w)}),
    Case(MESSAGES, "stop_sequences", limits.STOPS, lambda n, w: {"stop_sequences": stops(n)}),
    Case(MESSAGES, "output_config", SCHEMA,
         lambda n, w: {"output_config": {"format": {"type": "json_schema", "schema": schema(n, w)}}}),
    Case(COUNT, "messages: text", limits.TOKENIZED - 64, lambda n, w: {"messages": user(text(n))}),
    Case(COUNT, "costly: spaces", TEXT, lambda n, w: {"messages": user(" " * n)}),
    Case(INPUT_TOKENS, "costly: spaces", TEXT, lambda n, w: {"input": " " * n}),
    Case("/tokenize", "costly: spaces", TEXT, lambda n, w: {"prompt": " " * n}),
    Case("/api/chat", "costly: calls", PARTS // 2, lambda n, w: {"messages": calling(n, "{}")}),
    Case("/api/chat", "costly: images", limits.VALUES - 512,
         lambda n, w: {"messages": [{"role": "tool", "images": [""] * n}]}),
    Case("/api/generate", "context", limits.TOKENIZED, lambda n, w: {"context": [7] * n}),
    Case("/api/chat", "messages", limits.MESSAGES, lambda n, w: {"messages": HELLO * n}),
    Case("/api/chat", "tools", limits.TOOLS, lambda n, w: {"tools": tools(n, w)}),
    Case("/api/chat", "format", SCHEMA, lambda n, w: {"format": schema(n, w)}),
    Case("/api/chat", "options", limits.STOPS, lambda n, w: {"options": {"num_predict": 1, "stop": stops(n)}}),
    Case("/api/generate", "prompt", TEXT, lambda n, w: {"prompt": text(n)}),
    Case("/api/generate", "system", TEXT, lambda n, w: {"system": text(n)}),
    Case("/tokenize", "prompt", limits.TOKENIZED, lambda n, w: {"prompt": "7" * n}),
    Case("/tokenize", "prompt: too long", TEXT, lambda n, w: {"prompt": "7" * n}),
    Case("/tokenize", "messages", limits.MESSAGES, lambda n, w: {"messages": HELLO * n}),
    Case("/detokenize", "tokens", limits.TOKENIZED, lambda n, w: {"tokens": [7] * n}),
]
# fmt: on
