"""Small chat templates, each with the quirks of a family's own.

SAGUARO_TEMPLATES may name a folder of real ones, as files that end in .jinja. `STUDIED` then has those too.
"""

import functools
import os
import re
from pathlib import Path

from saguaro.chat.template import ChatTemplate
from saguaro.text.tokenizer import Tokenizer
from tests import tiny

_EACH = "{% for m in messages %}"
_TOOLS = "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
_ASK = "{% endfor %}{% if add_generation_prompt %}[assistant]"
_CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}"

HERMES = (
    _TOOLS + _EACH + "[{{ m.role }}]"
    "{% if m.reasoning_content %}{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' }}{% endif %}{{ m.content }}"
    + _CALLS + "{% if m.content or not loop.first %}{{ '\n' }}{% endif %}"
    "{{ '<tool_call>\n' }}{{ {'name': f.name, 'arguments': f.arguments} | tojson }}{{ '\n</tool_call>' }}"
    "{% endfor %}</s>"
    + _ASK + "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
)  # fmt: skip

# It opens the reasoning itself, takes one system message, and knows three efforts.
QWEN_XML = (
    "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('effort') }}"
    "{% endif %}{{ reasoning_effort }}"
    + _TOOLS + _EACH + "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}" + _CALLS + "<tool_call><function={{ f.name }}>"
    "{% for key, value in f.arguments.items() %}<parameter={{ key }}>{{ value }}</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}<|im_end|>"
    + _ASK + "{{ '<think>\n' }}{% endif %}"
)  # fmt: skip

# Ids of nine characters, and turns that alternate.
MISTRAL = (
    _TOOLS + _EACH + "{% if m.role == 'user' and not loop.first and loop.previtem.role in ['user', 'tool'] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
    "{% if m.role == 'tool' and m.tool_call_id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
    "[{{ m.role }}]{{ m.tool_call_id }}{{ m.content }}"
    + _CALLS + "{% if c.id | length != 9 %}{{ raise_exception('nine') }}{% endif %}"
    "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}{% endfor %}"
    + _ASK + "{% endif %}"
)  # fmt: skip

# It shows a message's first call alone, wants a description, and refuses text beside reasoning and a call.
HARMONY = (
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    + _EACH + "{% if m.tool_calls %}{% if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}{{ m.content }}<|end|>"
    "to={{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}"
    + _ASK + "{% endif %}"
)  # fmt: skip

# It lists the tools, and drops past calls.
LFM = "<|tool_call_start|>" + _TOOLS + _EACH + "[{{ m.role }}]{{ m.content }}" + _ASK + "{% endif %}"

# No tools and no system role.
OLD_GEMMA = (
    _EACH + "{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('alternate') }}{% endif %}"
    "[{{ m.role }}]{{ m.content }}" + _ASK + "{% endif %}"
)  # fmt: skip

# It wants a question, and takes the reasoning out of a message's text to write it in its own way.
QWEN_STRICT = (
    "{% set asked = namespace(at=-1) %}{% for m in messages %}"
    "{% if m.role == 'user' and not m.content.startswith('<tool_response>') %}{% set asked.at = loop.index0 %}"
    "{% endif %}{% endfor %}{% if asked.at < 0 %}{{ raise_exception('no question') }}{% endif %}"
    + _TOOLS + _EACH + "[{{ m.role }}]{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}"
    "{% set thought = m.reasoning_content or (parts[0] | replace('<think>', '') | trim if parts[1:] else '') %}"
    "{% if loop.index0 > asked.at %}{{ '<think>\n' + thought + '\n</think>\n\n' }}{% endif %}{{ parts[-1] | trim }}"
    "{% else %}{{ m.content }}{% endif %}"
    + _CALLS + "<tool_call><function={{ f.name }}>{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>{{ value }}</parameter>{% endfor %}</function></tool_call>{% endfor %}<|im_end|>"
    + _ASK + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}{% endif %}"
)  # fmt: skip

# Questions and answers alternate, not counting calls. Nothing opens an answer, none is empty, reasoning is a part of
# the content, and text beside a call is dropped.
MISTRAL_STRICT = (
    "{% set said = messages | rejectattr('role', 'in', ['system', 'tool']) | rejectattr('tool_calls') | list %}"
    "{% for m in said %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}"
    "{% endfor %}" + _TOOLS + _EACH + "{% if m.role != 'assistant' %}[{{ m.role }}]{{ m.content }}[/{{ m.role }}]"
    "{% elif m.tool_calls %}" + _CALLS + "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}{% endfor %}</s>"
    "{% elif not m.content %}{{ raise_exception('empty') }}{% elif m.content is string %}{{ m.content }}</s>{% else %}"
    "{% for p in m.content %}{{ '[THINK]' + p.thinking + '[/THINK]' if p.thinking else p.text }}{% endfor %}</s>"
    "{% endif %}{% endfor %}"
)  # fmt: skip

# It knows a few keywords of a schema, and takes a property for one. It looks through all that follows a call for the
# results, puts the text beside a call after them, and does not open an answer that follows another.
GEMMA = (
    "{% macro fields(s) %}{% for name, p in (s.properties or {}).items() if name not in ['type', 'description'] %}"
    "{{ name }}:({{ p.type }} {{ p.description }} {{ p.enum if p.type == 'string' }} {{ p.nullable }} {{ fields(p) }}"
    "{{ fields(p['items']) if p['items'] is mapping }}){% endfor %}{% endmacro %}{{ '<|think|>' if enable_thinking }}"
    "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}"
    "{{ fields(t.function.parameters or {}) }}{% endfor %}"
    + _EACH + "{% if m.role != 'tool' %}{% if m.role != 'assistant' or loop.first or loop.previtem.role != m.role %}"
    "[{{ m.role }}]{% endif %}{% if m.tool_calls %}"
    "{% if m.reasoning %}<|channel>thought{{ m.reasoning }}<channel|>{% endif %}"
    + _CALLS + "<|tool_call>call:{{ f.name }}{{ f.arguments | tojson }}<tool_call|>{% endfor %}"
    "{% set row = namespace(on=true) %}{% for r in messages[loop.index:] %}"
    "{% set row.on = r.role == 'tool' and row.on %}{% if row.on %}[tool]{{ r.name }}{{ r.content }}{% endif %}"
    "{% endfor %}{% endif %}{{ m.content }}{% endif %}"
    + _ASK + "{% endif %}"
)  # fmt: skip

# It writes types that are short, joins a default to text, and refuses a result without a call. Once the model has
# answered, it drops what stood beside earlier calls.
HARMONY_TYPED = (
    "{% macro kind(p) %}{% if p.properties %}{% for name, own in p.properties.items() %}{{ name }}:{{ kind(own) }},"
    "{% endfor %}{% elif p['items'] is mapping %}{% set item = kind(p['items']) %}"
    "{{ item if item | length < 40 else 'any' }}[]"
    "{% else %}{{ p.type or 'any' }}{% endif %}{% endmacro %}Effort: {{ reasoning_effort }}"
    "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{% for name, p in t.function.parameters.properties.items() %}{{ name }} {{ p.description }} {{ kind(p) }}"
    "{% if p.enum and p.default is defined %}{{ ' = ' + p.default }}{% endif %}{% endfor %}{% endfor %}"
    + _EACH + "{% if m.tool_calls %}{% if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% if not messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}{{ m.content }}<|end|>{% endif %}"
    "to={{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'tool' and (loop.first or not loop.previtem.tool_calls) %}{{ raise_exception('no call') }}"
    "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}"
    + _ASK + "{% endif %}"
)  # fmt: skip

# With tools, it takes the first message for the user's. It shows one call in a message, and no text beside it.
LLAMA = (
    "{# ipython #}{% set start = 1 if messages[0].role == 'system' else 0 %}"
    + _EACH + "{% if tools and loop.index0 == start %}[user]{{ tools | tojson }}{{ m.content }}"
    "{% elif m.tool_calls %}[assistant]{{ m.tool_calls[0].function | tojson }}{% else %}[{{ m.role }}]{{ m.content }}"
    "{% endif %}" + _ASK + "{% endif %}"
)  # fmt: skip

# Its switch is `thinking`, and acts only on a system message of its own. It shows the text of documents.
GRANITE = (
    "{# <|tool_call|> #}{% if messages[0].role != 'system' %}[system]Be good."
    "{% if thinking and not tools %} Reason inside <think></think>.{% endif %}{% endif %}"
    "{% for d in documents or [] %}[document]{{ d.text }}{% endfor %}"
    + _TOOLS + _EACH + "[{{ m.role }}]{{ m.content }}" + _ASK + "{% endif %}"
)  # fmt: skip

ALL = {name: value for name, value in vars().items() if name.isupper() and not name.startswith("_")}
_CONTROL = re.compile(r"<\|[^<>\s]+>|<\w+\|>|</?think>|\[/?[A-Z_]{4,}\]")
_REAL = sorted(Path(folder).glob("*.jinja")) if (folder := os.environ.get("SAGUARO_TEMPLATES")) else []
STUDIED = ALL | {path.stem: path.read_text("utf-8") for path in _REAL}


@functools.cache
def template(name):
    """With a tokenizer that has the template's control tokens."""
    wrapped = tiny.byte_tokenizer()
    wrapped.chat_template = STUDIED[name]
    wrapped.add_tokens(sorted(set(_CONTROL.findall(STUDIED[name]))))
    return ChatTemplate(Tokenizer(wrapped))
