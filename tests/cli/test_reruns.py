"""What a second run keeps, does again and refuses."""

import json

import pytest

LINES = [{"prompt": text} for text in "abc"]
CHOICE = ["--structured-outputs", '{"choice": ["yes, and there is more to say"]}']


def request(name, **body):
    return {"custom_id": name, "body": {"messages": [{"role": "user", "content": name}], **body}}


def without_index(results):
    return [result | {"index": None} for result in results]


@pytest.mark.parametrize("as_openai", [False, True])
def test_cut_answers_are_counted_and_a_higher_limit_redoes_only_those(generate, out, as_openai):
    ends_at_once = {"logit_bias": {"259": 100}, "stop": "he"}
    lines = [{"prompt": "a"}, {"prompt": "b", **ends_at_once}]
    if as_openai:
        lines = [request("a"), request("b", **ends_at_once)]
    code, [_, whole], errors = generate(lines)
    assert (code, "1 of 2 answers were cut short" in errors) == (0, True)
    assert "0 of them new" in generate(lines)[2]

    code, [longer, kept], errors = generate(lines, "--max-tokens", 9)
    assert (code, kept, "1 of them new" in errors) == (0, whole, True)
    if as_openai:
        assert longer["response"]["body"]["usage"]["completion_tokens"] == 9
    else:
        assert len(longer["outputs"][0]["token_ids"]) == 9
    assert "0 of them new" in generate(lines, "--max-tokens", 9)[2]
    assert "a lower one needs another --output" in generate(lines, "--max-tokens", 8)[2]
    assert [path.name for path in out.parent.glob("out*")] == ["out.jsonl"]


def test_a_lines_own_limit_may_be_raised_and_a_failed_start_loses_no_cut_answer(generate):
    _, before, _ = generate([{"prompt": "a", "max_tokens": 2}, LINES[1]])
    raised = [{"prompt": "a", "max_tokens": 4}, LINES[1]]
    assert generate(raised, "--draft", "/no/such/draft")[:2] == (1, before)
    _, [longer, kept], _ = generate(raised)
    assert (len(longer["outputs"][0]["token_ids"]), kept) == (4, before[1])


def test_a_cut_answer_fails_under_a_grammar(generate, saguaro, target):
    lines = [LINES[0], {"prompt": "b", "structured_outputs": {"choice": ["no"]}}]
    code, [cut, whole], errors = generate(lines, *CHOICE)
    assert (code, cut["error"]["code"], "1 of 2 results" in errors) == (1, "length", True)
    code, [redone, kept], _ = generate(lines, *CHOICE, "--max-tokens", 60)
    assert (code, redone["outputs"][0]["text"], kept) == (0, "yes, and there is more to say", whole)
    assert saguaro("generate", target, "a", "--max-tokens", 3, *CHOICE)[0] == 1
    assert "The answer was cut short" in saguaro("generate", target, "a", "--max-tokens", 3, "--ignore-eos")[2]


def test_rows_may_be_removed_moved_and_added_and_no_result_is_lost(generate, out):
    _, [a, b, c, twin], _ = generate([*LINES, LINES[0]])
    code, results, errors = generate([LINES[2], {"prompt": "new"}, LINES[0], LINES[0]])
    assert (code, "4 of 4 results, 1 of them new" in errors) == (0, True)
    assert [result["index"] for result in results] == [0, 1, 2, 3]
    assert without_index([results[0], *results[2:]]) == without_index([c, a, twin])
    assert json.loads(out.with_name("out.jsonl.removed").read_text()) == b


def test_a_users_file_is_not_taken_for_the_removed_results(generate, out):
    _, before, _ = generate(LINES)
    out.with_name("out.jsonl.removed").write_text("mine")
    assert generate(LINES[1:])[:2] == (1, before)
    assert out.with_name("out.jsonl.removed").read_text() == "mine"


def test_other_prompts_or_settings_are_refused_but_the_cache_may_differ(generate):
    _, before, _ = generate(LINES[:2], "--max-model-len", 64)
    for flags, reason in [
        ([], "made with --max-model-len 64"),
        (["--max-model-len", 128], "made with --max-model-len 64"),
        (["--max-model-len", 64, "--kv-cache-tokens", 64], "made without --kv-cache-tokens"),
        (["--max-model-len", 64, "--coupling", "rejection"], "made with --coupling gumbel"),
        (["--max-model-len", 64, "--data-field", "system"], "another prompt, model or sampling"),
    ]:
        code, results, errors = generate(LINES, *flags)
        assert (code, results, reason in errors) == (1, before, True), flags
    assert generate(LINES[2:], "--max-model-len", 64)[:2] == (1, before)

    salted = [line | {"cache_salt": "a", "cache_prompt": False} for line in LINES]
    code, results, _ = generate(salted, "--max-model-len", 64, "--cache-salt", "b", "--no-cache-prompt")
    assert (code, results[:2]) == (0, before)


def test_a_file_resumes_after_a_power_cut(generate, out):
    _, before, _ = generate(LINES)
    a, b, c = out.read_bytes().splitlines(keepends=True)
    for damaged, lost in [
        (a + b + bytes(len(c)), 1),
        (a + b + c[:90] + bytes(4096), 1),
        (a + b[:90] + bytes(len(b) - 90) + c, 1),
        (a + bytes(len(b) + 9) + c[9:], 2),
        (bytes(20) + a[20:] + b + c, 1),
        (bytes(len(a)), 3),
    ]:
        out.write_bytes(damaged)
        code, results, errors = generate(LINES)
        assert (code, f"3 of 3 results, {lost} of them new" in errors) == (0, True)
        assert [result["outputs"] for result in results] == [result["outputs"] for result in before]


def test_a_higher_n_predict_redoes_a_cut_answer(generate):
    for tokens in (2, 4):
        code, [result], _ = generate([request("a", n_predict=tokens, ignore_eos=True)])
        assert (code, result["response"]["body"]["usage"]["completion_tokens"]) == (0, tokens)
