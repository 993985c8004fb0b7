"""All that a tool's schema says reaches the prompt, though the template may know few of its keywords."""

import itertools
import random
from typing import Literal

import pydantic
import pytest

from saguaro.chat.template import Chat
from tests.chat.templates import STUDIED, template
from tests.chat.test_template import HELLO, render

each_template = pytest.mark.parametrize("name", STUDIED)
PICKY = ["GEMMA", "HARMONY_TYPED"]


def prompt(name, parameters):
    tool = {"type": "function", "function": {"name": "plan", "description": "Plans.", "parameters": parameters}}
    return template(name).render(Chat([{"role": "user", "content": "Go"}], tools=[tool])).text


class Harbour(pydantic.BaseModel):
    berth: int = pydantic.Field(description="Counted from the sea.", le=4321)
    side: Literal["starboard", "larboard"] | None = None


class Voyage(pydantic.BaseModel):
    start: Harbour | None = None
    stops: list[Harbour]
    description: str = pydantic.Field(description="For the log.")


@each_template
def test_the_nested_fields_of_a_pydantic_model_reach_the_prompt(name):
    text = prompt(name, Voyage.model_json_schema())
    assert all(word in text for word in ("berth", "from the sea", "4321", "larboard", "For the log"))


def test_they_are_written_in_the_templates_own_way_where_it_has_one():
    assert " True berth:(integer Counted" in prompt("GEMMA", Voyage.model_json_schema())
    assert "description:(string For the log." in prompt("GEMMA", Voyage.model_json_schema())
    assert "berth:integer,side:string," in prompt("HARMONY_TYPED", Voyage.model_json_schema())


@each_template
@pytest.mark.parametrize("default", [1, None])
def test_a_default_need_not_be_a_string(name, default):
    assert "7007" in prompt(name, {"type": "object", "properties": {"days": {"enum": [1, 7007], "default": default}}})


def any_schema(rng, words, definitions, depth):
    """Each word that it takes stands for something that the model must be told."""

    def inner():
        return any_schema(rng, words, definitions, depth - 1)

    def referred():
        key = f"Kind{len(definitions)}"
        definitions[key] = {}
        definitions[key] = inner()
        return {"$ref": f"#/$defs/{key}"}

    def record():
        names = [next(words), next(words)]
        return {"type": "object", "properties": {key: inner() for key in names}, "required": names[:1]}

    leaves = [
        lambda: {"type": rng.choice(["string", "integer", "boolean", "object", "array", ["string", "null"]])},
        lambda: {"type": ["string", "integer"], "description": next(words)},
        lambda: {"type": "string", "enum": [next(words), next(words)], "default": rng.choice([None, 1])},
        lambda: {"type": "string", rng.choice(["pattern", "format", "default", "const"]): next(words)},
        lambda: {"enum": [next(words), 1, None]},
        dict,
    ]
    branches = [
        record,
        record,
        referred,
        lambda: {"type": "array", "items": inner()},
        lambda: {"type": "array", "prefixItems": [inner(), inner()]},
        lambda: {"type": "object", "additionalProperties": inner()},
        lambda: {"anyOf": [inner(), {"type": "null"}], "default": None},
        lambda: {rng.choice(["anyOf", "oneOf"]): [inner(), inner()]},
        lambda: {"allOf": [record(), record()], "description": next(words)},
        lambda: referred() | {"description": next(words)},
    ]
    return rng.choice(branches if depth and rng.random() < 0.8 else leaves)()


@each_template
def test_every_word_of_any_schema_reaches_the_prompt(name):
    for seed in range(40 if name in PICKY else 3 if name.isupper() else 300):
        rng, numbers, definitions = random.Random(seed), itertools.count(), {}
        words = (f"word{number}q" for number in numbers)
        properties = {next(words): any_schema(rng, words, definitions, 3) for _ in range(2)}
        parameters = {"type": "object", "properties": properties, "$defs": definitions}
        text = prompt(name, parameters)
        assert all(f"word{number}q" in text for number in range(next(numbers))), (seed, parameters, text)


def chain(length, keys):
    def link(number):
        return {"type": "object", "properties": {key: {"$ref": f"#/$defs/d{(number + 1) % length}"} for key in keys}}

    return link(-1) | {"$defs": {f"d{number}": link(number) for number in range(length)}}


@pytest.mark.parametrize("name", PICKY)
@pytest.mark.parametrize(("length", "keys"), [(1, "a"), (300, "a"), (30, "abcd")], ids=["circle", "deep", "doubling"])
def test_references_without_end_stay_references(name, length, keys):
    schema = chain(length, keys)
    text = prompt(name, schema)
    assert f'"d{length - 1}": ' in text and len(text) < 12 * len(str(schema))


def test_a_schema_on_which_the_template_fails_is_given_as_text():
    source = "{{ tools | tojson }}{{ raise_exception('no') if 'flat' in tools[0].function.parameters }}"
    tool = {"type": "function", "function": {"name": "plan", "parameters": {"flat": "Zigzag"}}}
    text = render(source, HELLO, tools=[tool]).text
    assert '"description": "Schema: ' in text and "Zigzag" in text
