"""The known fields of requests that would change the answer. Each is obeyed or refused, and never ignored.

A table gives each field the values at which it changes nothing. A route refuses any other value, unless it obeys the
field.
"""

from collections.abc import Container, Mapping
from typing import Any

NeutralValues = Mapping[str, tuple[Any, ...]]

_EMPTY: tuple[Any, ...] = ("", [], {})

# Of llama.cpp and Ollama.
OTHER_SAMPLERS: NeutralValues = {
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "samplers": _EMPTY,
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "typical_p": (1,),
    "xtc_probability": (0,),
}

_OPENAI: NeutralValues = {
    "audio": _EMPTY,
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", *_EMPTY),
    "functions": _EMPTY,
    "logprobs": (False,),
    "modalities": (["text"], *_EMPTY),
    "moderation": _EMPTY,
    "n": (1,),
    "suffix": _EMPTY,
    "top_logprobs": (0,),
    "verbosity": ("medium",),
    "web_search_options": (),  # even an empty object turns the search on
}

_VLLM: NeutralValues = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": _EMPTY,
    "bad_words": _EMPTY,
    "chat_template": _EMPTY,
    "continue_final_message": (False,),
    "documents": _EMPTY,
    "guided_whitespace_pattern": _EMPTY,
    "include_reasoning": (True,),
    "kv_transfer_params": _EMPTY,
    "length_penalty": (1,),
    "logits_processors": _EMPTY,
    "logprob_token_ids": _EMPTY,
    "logprobs_mode": ("raw_logprobs",),
    "prompt_embeds": _EMPTY,
    "prompt_logprobs": (),
    "repetition_detection": _EMPTY,
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "structural_tag": _EMPTY,
    "thinking_token_budget": (-1,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "vllm_xargs": _EMPTY,
    "watermarking": (False,),
}

_LLAMA_CPP: NeutralValues = {
    "generation_prompt": _EMPTY,
    "grammar_lazy": (False,),
    "grammar_triggers": _EMPTY,
    "lora": _EMPTY,
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "parse_tool_calls": (True,),
    "post_sampling_probs": (False,),
    "preserved_tokens": _EMPTY,
    "reasoning_budget": (-1,),
    "reasoning_budget_tokens": (-1,),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": _EMPTY,
    "return_tokens": (False,),
    "t_max_predict_ms": (-1, 0),
    "thinking_budget_tokens": (-1,),
}

# vLLM and llama.cpp take their own fields on Responses and Messages too.
GENERATION: NeutralValues = {**_OPENAI, **_VLLM, **_LLAMA_CPP, **OTHER_SAMPLERS}

# llama.cpp's editor plug-ins send these with every request. They only pick fields, order filters or end a reply early.
_EDITORS = ("n_indent", "response_fields", "samplers", "t_max_predict_ms")
INFILL: NeutralValues = {name: neutral for name, neutral in GENERATION.items() if name not in _EDITORS}

EMBEDDINGS: NeutralValues = {
    "add_special_tokens": (True,),
    "embed_dtype": ("float32",),
    "max_tokens_per_doc": (),
    "messages": _EMPTY,
    "normalize": (),
    "rank_fields": _EMPTY,
    "truncate_prompt_tokens": (),
}
TOKENIZE: NeutralValues = {"chat_template": _EMPTY, "return_token_strs": (False,)}

RESPONSES: NeutralValues = {
    **GENERATION,
    "background": (False,),
    "conversation": _EMPTY,
    "enable_response_messages": (False,),
    "personality": _EMPTY,
    "previous_input_messages": _EMPTY,
    "previous_response_id": _EMPTY,
    "prompt": _EMPTY,
    "reasoning_effort": (),
    "truncation": ("disabled",),
}

MESSAGES: NeutralValues = {
    **GENERATION,
    "compaction": (),
    "container": _EMPTY,
    "mcp_servers": _EMPTY,
    "reasoning_effort": (),
    "resumption": ({"type": "disabled"},),
    "thread": (),
}

OLLAMA: NeutralValues = {
    "_debug_render_only": (False,),
    "context": _EMPTY,
    "images": _EMPTY,
    "suffix": _EMPTY,
    "template": _EMPTY,
}


def first_unsupported(given: Mapping[str, Any], table: NeutralValues, obeyed: Container[str] = ()) -> str | None:
    """The name of a field that has to be refused, if there is one. Null counts as absent."""
    for name, neutral in table.items():
        if name not in obeyed and given.get(name) is not None and given[name] not in neutral:
            return name
    return None
