"""Files of prompts: what a line may say, and what a second run does."""

import json
import shutil

from openai.types import Completion
from openai.types.chat import ChatCompletion

from saguaro import SamplingParams
from saguaro.engine.sequence import Sequence
from tests import tiny

SEEDED = ["--seed", 3, "--max-tokens", 6]
HELLO = [{"role": "user", "content": "hello"}]
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "gpt-4o", **body}}


def test_results_carry_the_fields_of_their_lines(generate):
    line = {"id": "a", "gold": {"x": [1]}, "index": 9, "input_index": 8, "error": "typo", "half": "\ud800"}
    code, [result], errors = generate([line | {"prompt": "hi", "temprature": 0}])
    assert (code, result["version"], result["index"]) == (0, 2, 0)
    assert (result["id"], result["gold"], result["half"]) == ("a", {"x": [1]}, "\ud800")
    assert (result["input_input_index"], result["input_index"], result["input_error"]) == (9, 8, "typo")
    assert "line 1: 'temprature' is only carried to the result; did you mean 'temperature'?" in errors


def test_a_line_has_its_own_settings_and_the_flags_do_the_rest(generate, plain):
    lines = [
        {"messages": HELLO, "max_tokens": None},
        {"messages": HELLO, "seed": 5, "max_completion_tokens": 9.0, "n": 2},
    ]
    params = [SamplingParams(seed=3, max_tokens=6), SamplingParams(seed=5, max_tokens=9, n=2)]
    for result, expected in zip(generate(lines)[1], plain.chat([HELLO, HELLO], params), strict=True):
        assert [one["token_ids"] for one in result["outputs"]] == [one.token_ids for one in expected.outputs]


def test_the_system_flag_serves_lines_without_their_own(generate, saguaro, target):
    own = [{"role": "system", "content": "C"}, *HELLO]
    lines = [{"prompt": "hello"}, {"messages": HELLO}, {"prompt": "hello", "system": "B"}, {"messages": own}]
    prompts = [result["prompt"] for result in generate(lines, "--system", "A")[1]]
    assert prompts == [f"<s>[system]{system}[user]hello[assistant]" for system in "AABC"]
    assert "another prompt" in generate(lines, "--system", "Z")[2]
    assert "--raw leaves out" in saguaro("generate", target, "x", "--system", "A", "--raw")[2]


def test_a_table_from_excel(saguaro, target, tmp_path):
    table = tmp_path / "in.csv"
    table.write_bytes("ID;Frage;Max tokens\r\n007;Größe?;2\r\n008;;\r\n009;Wo?;\r\n".encode("cp1252"))
    command = ["generate", target, "--prompts", table, "--prompt-field", "frage", *SEEDED]
    code, shown, errors = saguaro(*command, "--encoding", "cp1252", "--json")
    first, empty, last = map(json.loads, shown.splitlines())
    assert (code, first["id"], first["prompt"]) == (1, "007", "<s>[user]Größe?[assistant]")
    assert [len(result["outputs"][0]["token_ids"]) for result in (first, last)] == [2, 6]
    assert f"Error: {empty['error']['message']}" == f"Error: {table}, line 3: the prompt is empty" in errors
    assert "--- prompt 3 (009)\n" in saguaro(*command, "--encoding", "cp1252")[1]
    assert "line 2: this is not UTF-8" in saguaro(*command)[2]
    assert "'ansi' is no text encoding" in saguaro(*command, "--encoding", "ansi")[2]


def test_a_bad_line_is_named_the_rest_go_on_and_a_second_run_does_only_that(generate):
    bad = {
        "not valid JSON": '{"prompt": "a',
        "the prompt is too long": {"prompt": "x" * 2000},
        "temperature must be": {"prompt": "a", "temperature": "hot"},
        "message 0 needs a role": {"messages": [7]},
        "expected": {"text": "a"},
        "the prompt is not valid Unicode": {"prompt": "\ud800"},
        "tool_choice asks for a tool": {"prompt": "a", "tool_choice": "required"},
        "response_format: Input should be": {"prompt": "a", "response_format": "json"},
    }
    good = {"prompt": "fine"}
    code, results, errors = generate([good, *bad.values(), good])
    assert code == 1
    assert "8 of 10 prompts failed" in errors
    for line, reason in enumerate(bad, 2):
        assert f"in.jsonl, line {line}: {reason}" in errors
        assert reason in results[line - 1]["error"]["message"]

    code, again, errors = generate([good] * 10)
    assert (code, again[0], again[9]) == (0, results[0], results[9])
    assert "10 of 10 results, 8 of them new" in errors


def test_a_prompt_that_ends_in_an_error_does_not_count_as_done(generate, monkeypatch):
    lines, commit = [{"prompt": "a", "seed": 1}, {"prompt": "b", "id": "b"}], Sequence.commit

    def without_a_token(sequence, tokens, scored):
        return commit(sequence, tokens if sequence.params.seed == 1 else [-1], scored)

    with monkeypatch.context() as patch:
        patch.setattr(Sequence, "commit", without_a_token)
        code, [_, failed], errors = generate(lines)
    assert (code, failed["id"], failed["error"]["code"]) == (1, "b", "model_error")
    assert "in.jsonl, line 2: " in errors
    code, [_, done], errors = generate(lines)
    assert (code, done["outputs"][0]["finish_reason"]) == (0, "length")
    assert "2 of 2 results, 1 of them new" in errors


def test_results_of_different_weights_are_never_mixed(generate, target, draft, tmp_path, out):
    model, lines = shutil.copytree(target, tmp_path / "model"), [{"prompt": "a"}, {"prompt": "b"}]
    generate(lines[:1], model=model)
    kept = out.read_bytes()

    def refusal(lines, *flags):
        code, _, errors = generate(lines, *flags, model=model)
        assert (code, out.read_bytes()) == (1, kept)
        return errors

    assert "quantization=int8" in refusal(lines, "--quantization", "int8")
    assert "kv_cache_dtype=int8" in refusal(lines, "--kv-cache-dtype", "int8")
    shutil.copy(f"{draft}/model.safetensors", model)
    assert "the result of other weights" in refusal(lines)
    assert "the result of other weights" in refusal(lines[:1])
    # The same weights at another path are the same.
    assert "2 of 2 results, 1 of them new" in generate(lines, model=target)[2]

    out.unlink()
    generate(lines[:1], "--load-format", "dummy", model=model)
    kept = out.read_bytes()
    assert "other weights (dummy" in refusal(lines)


def test_a_template_file_that_has_changed_is_noticed(generate, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text(tiny.TEMPLATE)
    assert generate([{"prompt": "a"}], "--chat-template", template)[0] == 0
    template.write_text("Be rude. " + tiny.TEMPLATE)
    assert "another prompt, model or sampling" in generate([{"prompt": "a"}], "--chat-template", template)[2]


def test_a_file_of_a_later_version_is_left_alone(generate, out):
    out.write_text('{"version": 3, "index": 0, "job": "a", "error": "b"}\n')
    code, [result], errors = generate([{"prompt": "a"}])
    assert (code, result["version"]) == (1, 3)
    assert "version 3; this release reads 1 and 2" in errors


def test_openai_batches_in_and_out(generate, plain):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [17]}}}
    lines = [
        request("chat", messages=HELLO, seed=1, logprobs=True, top_logprobs=2, colour="red"),
        request("text", "/v1/completions", prompt="hello", logprobs=1),
        request("schema", "/chat/completions", messages=HELLO, response_format=schema),
        request("chat", messages=HELLO),
        request("embedding", "/v1/embeddings", input="a"),
        request("suffix", "/v1/completions", prompt="a", suffix="b"),
    ]
    code, results, errors = generate(lines)
    assert (code, [result["custom_id"] for result in results]) == (1, [line["custom_id"] for line in lines])
    assert [(result["response"]["status_code"], result["error"]) for result in results[:3]] == [(200, None)] * 3
    assert "not read: colour" in errors

    chat = ChatCompletion.model_validate(results[0]["response"]["body"])
    [expected] = plain.chat(HELLO, SamplingParams(seed=1, max_tokens=6))
    assert chat.choices[0].message.content == expected.outputs[0].text
    assert [len(token.top_logprobs) for token in chat.choices[0].logprobs.content] == [2] * 6
    assert (chat.usage.prompt_tokens, chat.usage.completion_tokens) == (len(expected.prompt_token_ids), 6)
    [text] = Completion.model_validate(results[1]["response"]["body"]).choices
    assert text.text == plain.generate("hello", SamplingParams(seed=3, max_tokens=6))[0].outputs[0].text
    assert len(text.logprobs.token_logprobs) == len(text.logprobs.text_offset) == 6
    assert results[2]["response"]["body"]["choices"][0]["message"]["content"] == "17"
    for result, reason in zip(results[3:], ("is also that of", "url must be", "cannot take a suffix"), strict=True):
        assert result["response"] is None
        assert reason in result["error"]["message"]

    code, [*again, torn], errors = generate([*lines[:3], '{"custom_id": "d", "bo'])
    assert (code, again, torn["custom_id"], torn["response"]) == (1, results[:3], None, None)
    assert "line 4: not valid JSON" in errors


def test_an_openai_batch_calls_tools_and_goes_to_standard_output(saguaro, target, says):
    says('<tool_call>\n{"name": "tide", "arguments": {}}\n</tool_call>')
    line = json.dumps(request("a", messages=HELLO, tools=[TOOL]))
    result = json.loads(saguaro("generate", target, "--prompts", "-", stdin=line.encode())[1])
    [choice] = ChatCompletion.model_validate(result["response"]["body"]).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert choice.message.tool_calls[0].function.name == "tide"
