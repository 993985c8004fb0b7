"""Chat templates for the files of Ollama that have none, since it builds their prompts in code of its own."""

# Gemma 3 has no system role, so that text opens the first turn.
GEMMA3 = r"""
{{- bos_token -}}
{%- set system = messages[:1] | selectattr('role', 'eq', 'system') | list -%}
{%- for message in messages[system | length:] -%}
    {%- if message.role != ('user', 'assistant')[loop.index0 % 2] -%}
        {{- raise_exception('the user and the assistant must take turns') -}}
    {%- endif -%}
    {{- '<start_of_turn>' ~ ('user', 'model')[loop.index0 % 2] ~ '\n' -}}
    {{- system[0].content ~ '\n\n' if system and loop.first -}}
    {{- message.content | trim ~ '<end_of_turn>\n' -}}
{%- endfor -%}
{{- '<start_of_turn>model\n' if add_generation_prompt -}}
"""

_GEMMA4 = r"""
{%- macro quoted(text) -%} <|"|>{{ text }}<|"|> {%- endmacro -%}

{%- macro value(given) -%}
    {%- if given is string -%}
        {{ quoted(given) }}
    {%- elif given is mapping -%}
        { {%- for key, one in given | dictsort %}{{ ',' if not loop.first }}{{ key }}:{{ value(one) }}{% endfor -%} }
    {%- elif given is sequence -%}
        [ {%- for one in given %}{{ ',' if not loop.first }}{{ value(one) }}{% endfor -%} ]
    {%- else -%}
        {{ given | tojson }}
    {%- endif -%}
{%- endmacro -%}

{#- A JSON schema, with the keywords that the model knows, in their order. -#}
{%- macro schema(given) -%}
    {%- set known = ['description', 'enum', 'items', 'nullable', 'properties', 'required', 'type'] -%}
    { {%- for key in known if given.get(key) -%}
        {{ ',' if not loop.first }}{{ key }}:
        {%- if key == 'properties' -%}
            { {%- for name, one in given[key] | dictsort -%}
                {{ ',' if not loop.first }}{{ name }}:{{ schema(one) }}
            {%- endfor -%} }
        {%- elif key == 'items' and given[key] is mapping -%}
            {{ schema(given[key]) }}
        {%- else -%}
            {{ value(given[key] | upper if key == 'type' else given[key]) }}
        {%- endif -%}
    {%- endfor -%} }
{%- endmacro -%}

{{- bos_token -}}
{%- set system = messages[:1] | selectattr('role', 'in', ['system', 'developer']) | list -%}
{%- if system or tools or enable_thinking -%}
    {{- '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking else '') -}}
    {{- system[0].content | trim if system -}}
    {%- for tool in (tools or []) | map(attribute='function') -%}
        {{- '<|tool>declaration:' ~ tool.name ~ '{description:' ~ quoted(tool.description) -}}
        {{- ',parameters:' ~ schema(tool.parameters) if tool.parameters -}}
        {{- '}<tool|>' -}}
    {%- endfor -%}
    {{- '<turn|>\n' -}}
{%- endif -%}

{#- The model's calls, their results and its reply make one turn. Only the last turn keeps its reasoning. -#}
{%- set turns = messages[system | length:] -%}
{%- set seen = namespace(last_question=-1, calls=[]) -%}
{%- for message in turns -%}
    {%- set seen.last_question = loop.index0 if message.role == 'user' else seen.last_question -%}
{%- endfor -%}
{%- set models_own = ['assistant', 'tool'] -%}
{%- for message in turns -%}
    {%- set is_models = message.role in models_own -%}
    {%- set next_role = none if loop.last else loop.nextitem.role -%}
    {%- if not (is_models and not loop.first and loop.previtem.role in models_own) -%}
        {{- '<|turn>' ~ ('model' if is_models else message.role) ~ '\n' -}}
    {%- endif -%}
    {%- if message.role == 'tool' -%}
        {%- set call = seen.calls | selectattr('id', 'eq', message.tool_call_id) | first -%}
        {%- set name = call.function.name if call else message.name -%}
        {{- '<|tool_response>response:' ~ name ~ value({'value': message.content}) ~ '<tool_response|>' -}}
    {%- else -%}
        {%- set reasoning = message.reasoning or message.reasoning_content -%}
        {{- '<|channel>thought\n' ~ reasoning ~ '\n<channel|>' if reasoning and loop.index0 > seen.last_question -}}
        {{- (message.content or '') | trim -}}
        {%- set seen.calls = message.tool_calls or [] -%}
        {%- for call in seen.calls | map(attribute='function') -%}
            {{- '<|tool_call>call:' ~ call.name ~ value(call.arguments or {}) ~ '<tool_call|>' -}}
        {%- endfor -%}
    {%- endif -%}
    {%- if message.tool_calls -%}
        {{- '<|tool_response>' if next_role != 'tool' -}}
    {%- elif not (is_models and next_role in models_own) and not (loop.last and message.role == 'tool') -%}
        {{- '<turn|>\n' -}}
    {%- endif -%}
{%- endfor -%}

{%- if add_generation_prompt and turns and turns[-1].role == 'tool' -%}
    {{- '<|channel>thought\n' if enable_thinking -}}
{%- elif add_generation_prompt -%}
    {{- '<|turn>model\n' -}}
    {{- 'NO_THOUGHT' if not enable_thinking -}}
{%- endif -%}
"""
# With reasoning off, the larger models are given an empty thought, and the E2B and E4B none.
GEMMA4_SMALL = _GEMMA4.replace("NO_THOUGHT", "")
GEMMA4_LARGE = _GEMMA4.replace("NO_THOUGHT", r"<|channel>thought\n<channel|>")
