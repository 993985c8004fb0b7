"""Small chat templates, each with the habits of a family's own."""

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

ALL = {name: value for name, value in vars().items() if name.isupper() and not name.startswith("_")}
