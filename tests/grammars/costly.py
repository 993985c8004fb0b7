"""Small grammars that overflow llguidance's stack or take gigabytes, and random ones of their kinds."""

import json


def _ref(index):
    return {"$ref": f"#/$defs/d{index}"}


def _definitions(count, define):
    definitions = {f"d{index}": define(_ref(index + 1)) for index in range(count)}
    return {"json": {**_ref(0), "$defs": {**definitions, f"d{count}": {"type": "object"}}}}


def chained_objects(count):
    return _definitions(count, lambda following: {"type": "object", "properties": {"next": following}})


def chained_all_ofs(count):
    return _definitions(count, lambda following: {"allOf": [following]})


def doubling_objects(count):
    def define(following):
        both = {"allOf": [following, {"type": "object"}]}
        return {"type": "object", "properties": {"left": both, "right": both}}

    return _definitions(count, define)


def chained_rules(count):
    rules = [f'r{index}: "a" r{index + 1}' for index in range(count)]
    return {"grammar": "\n".join(["start: r0", *rules, f'r{count}: "b"'])}


def chained_gbnf_rules(count):
    rules = [f'r{index} ::= "a" r{index + 1}' for index in range(count)]
    return {"grammar": "\n".join(["root ::= r0", *rules, f'r{count} ::= "b"'])}


def inside_lark(wanted):
    return {"grammar": f'start: "x" part\npart: %json {json.dumps(wanted["json"])}'}


def _count(rng):
    """Mostly small, and now and then in the thousands."""
    return int(2 ** rng.choice([rng.uniform(0, 4), rng.uniform(0, 4), rng.uniform(4, 13)]))


def random_pattern(rng, depth=0):
    if depth > 4 or rng.random() < 0.25:
        return rng.choice(["a", "b", "[a-z]", ".", r"\w", r"\d", r"\p{L}", " ?", "[^x]"])
    one, other = random_pattern(rng, depth + 1), random_pattern(rng, depth + 1)
    nesting = _count(rng) if depth == 0 else 1
    return rng.choice(
        [
            f"({one}){{{_count(rng)}}}",
            f"({one}){{0,{_count(rng)}}}",
            f"({one})*{other}",
            f"({one}|{other})",
            one + other,
            "(" * nesting + one + rng.choice([")", ")?", ")+", "|b)a"]) * nesting,
            f"({one})?" * nesting,
        ]
    )


def _random_definition(rng, following):
    leaves = [
        {"type": "object"},
        {"type": "string", "pattern": random_pattern(rng, 2), "maxLength": _count(rng)},
        {"type": "number", "multipleOf": 1 / _count(rng), "maximum": 10.0 ** rng.randrange(300)},
        {"enum": list(range(min(_count(rng), 20)))},
        _ref(0),
    ]
    parts = [rng.choice([following, following, following, *leaves]) for _ in range(rng.randint(1, 3))]
    if rng.random() < 0.3:
        parts = [{rng.choice(["allOf", "anyOf"]): [part, rng.choice(leaves)]} for part in parts]
    named = {f"p{index}": part for index, part in enumerate(parts)}
    return rng.choice(
        [
            {rng.choice(["allOf", "anyOf", "oneOf"]): parts},
            {"type": "object", "properties": named, "required": list(named)[: rng.randrange(3)]},
            {"type": "object", "patternProperties": {random_pattern(rng, 3): parts[0]}, "maxProperties": _count(rng)},
            {"type": "array", "items": parts[0], "minItems": rng.choice([0, _count(rng)]), "prefixItems": parts[1:]},
            {**following, "properties": named},
        ]
    )


def random_schema(rng):
    """Each definition has the same form, so that its cost adds up along the chain."""
    form = json.dumps(_random_definition(rng, {"$ref": "NEXT"}))
    count = min(_count(rng), 400_000 // len(form))
    return _definitions(count, lambda following: json.loads(form.replace("NEXT", following["$ref"])))


def random_lark(rng):
    name = rng.choice(["r", "T"])  # rules or terminals
    pieces = ["NEXT", "NEXT", "NEXT?", "NEXT*", '"a"', '"b"?', "|", f"NEXT{{0,{_count(rng)}}}", '(NEXT | "c")+']
    pieces += [f"/{random_pattern(rng, 3)}/", "~NEXT", "& NEXT"] if name == "T" else ["r0"]
    form = " ".join(rng.choices(pieces, k=rng.randint(1, 4)))
    count = _count(rng)
    lines = [f"{name}{index}: {form.replace('NEXT', f'{name}{index + 1}')}" for index in range(count)]
    nesting = _count(rng) if rng.random() < 0.1 else 0
    return {"grammar": "\n".join([f"start: {'(' * nesting}{name}0{')' * nesting}", *lines, f'{name}{count}: "z"'])}


def random_structure(rng):
    kind = rng.choice(["schema", "schema", "lark", "lark", "regex", "nested"])
    if kind == "regex":
        return {"regex": random_pattern(rng)}
    if kind == "nested":
        return inside_lark(random_schema(rng))
    return random_schema(rng) if kind == "schema" else random_lark(rng)
