"""A line's field is obeyed, refused or carried, and never silently taken for something else."""

import json

import pytest

HELLO = [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize(("column", "cell", "value"), [("system", "Linux", "A"), ("temperature", "37.50", 0)])
def test_a_column_and_its_flag_are_ambiguous_until_the_user_says(generate, column, cell, value):
    table = [f"prompt,{column.title()}", f"hi,{cell}"]
    code, results, errors = generate(table, f"--{column}", value, name="in.csv")
    assert (code, results) == (1, [])
    assert f"--data-field {column}" in errors and f"--setting-field {column}" in errors
    code, [result], _ = generate(table, f"--{column}", value, "--data-field", column.title(), name="in.csv")
    assert (code, result[column], cell in result["prompt"]) == (0, cell, False)


def test_a_column_that_is_a_setting_is_named_and_wins(generate):
    table = ["prompt,system,top_k,grammar", "hi,B,,past tense", "hi,,,"]
    code, results, errors = generate(table, "--system", "A", "--setting-field", "system", name="in.csv")
    assert (code, results[0]["grammar"]) == (0, "past tense")
    assert [result["prompt"] for result in results] == [f"<s>[system]{one}[user]hi[assistant]" for one in "BA"]
    assert "Taken as settings: system." in errors


def test_a_known_field_that_is_not_obeyed_fails_its_line(generate):
    refused = {"bad_words": ["a"], "guided_regex": "a", "documents": [{"text": "a"}], "mirostat": 2, "best_of": 3}
    bodies = [{name: value} for name, value in refused.items()] + [{"mirostat": 0, "bad_words": [], "echo": False}]
    lines = [{"messages": HELLO, **body} for body in bodies]
    _, [*failed, neutral], _ = generate(lines)
    for result, name in zip(failed, refused, strict=True):
        assert f"{name} is not supported" in result["error"]["message"]
    assert not neutral.get("error")
    _, results, _ = generate(lines, "--data-field", "documents")
    assert (results[2]["documents"], "error" in results[2]) == (refused["documents"], False)


def test_a_table_may_ask_for_the_top_logprobs(generate):
    _, [result], _ = generate(["prompt,logprobs,top_logprobs", "hi,TRUE,3"], name="in.csv")
    assert len(result["outputs"][0]["logprobs"][0]) in (3, 4)  # the chosen token may not be among them


def test_raw_text_has_no_place_for_a_templates_fields(generate):
    _, [result], _ = generate([{"prompt": "a", "reasoning_effort": "high"}], "--raw")
    assert "reasoning_effort needs a chat template" in result["error"]["message"]


def test_whatever_is_carried_gives_a_line_of_json(generate, saguaro, target):
    odd = '{"prompt": "a", "score": [NaN, 1e999, -Infinity, 1.5]}'
    deep = ['{"prompt": "a", "tree": ' + "[" * levels + "]" * levels + "}" for levels in (150, 980, 9800)]
    code, results, _ = generate([odd, *deep, {"prompt": "title", "messages": HELLO}])
    assert (code, results[0]["score"]) == (1, [None, "Infinity", "-Infinity", 1.5])
    assert results[1]["tree"] == json.loads(deep[0])["tree"]
    assert all("nested more than 200 deep" in result["error"]["message"] for result in results[2:4])
    assert results[4]["input_prompt"] == "title"
    shown = saguaro("generate", target, "--prompts", "-", "--json", "--max-tokens", 2, stdin=odd.encode())[1]
    assert json.loads(shown)["score"] == results[0]["score"]


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt"])
def test_a_file_that_python_printed_is_refused_once(generate, name):
    code, results, errors = generate([str({"prompt": "a"})] * 50, name=name)
    assert (code, results, errors.count("use json.dumps")) == (1, [], 1)
    code, results, errors = generate([{"prompt": "a"}, *[str({"prompt": "a"})] * 1001], name=name)
    assert (code, results, errors.count("1001 of the 1002 rows cannot be read")) == (1, [], 1)


@pytest.mark.parametrize(
    ("cells", "flags", "is_shared"),
    [
        (["7,", "7,"], [], True),
        (["7,", "8,"], [], False),
        (["7,", "7,FALSE"], [], False),
        (["7,", ","], ["--cache-salt", 7], True),
        ([",", ","], ["--no-cache-prompt"], False),
    ],
)
def test_who_shares_a_prefix(generate, cells, flags, is_shared):
    table = ["prompt,cache_salt,cache_prompt", *(f"{'x' * 60},{own}" for own in cells)]
    _, [_, second], _ = generate(table, "--max-num-seqs", 1, *flags, name="in.csv")
    assert (second["num_cached_tokens"] > 0) == is_shared
