import json

import pytest

from saguaro import SaguaroError
from saguaro.text.prompt_file import parse_prompts, read_prompts

PROMPTS = ["Où est la gare ?", "你好\u2028again", "{braces} stay"]
FORMS = {
    "p.txt": "\n".join(PROMPTS),
    "p.jsonl": "\n".join(json.dumps({"id": 1, "prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS),
    "lines": "\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS),
    "p.json": json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=2),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t\n"])
@pytest.mark.parametrize("name", FORMS)
def test_a_file_as_people_save_it(name, newline, encoding):
    assert parse_prompts(f"\n{FORMS[name]}\n".replace("\n", newline).encode(encoding), name) == PROMPTS


def test_conversations():
    messages = [{"role": "user", "content": "hi"}]
    assert parse_prompts(json.dumps({"messages": messages}).encode(), "p.jsonl") == [messages]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": "b\n{"prompt": "c"}', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\n{"text": "b"}', "line 2: expected"),
        (b'{"prompt": " "}', "line 1: the prompt is empty"),
        ("a\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("abc".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (b" \n", "holds no prompts"),
    ],
)
def test_a_bad_file_names_the_cause(data, message):
    with pytest.raises(SaguaroError, match=message):
        parse_prompts(data, "prompts")


def test_what_is_not_read_is_named(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"id": 7, "prompt": "Hi", "max_tokens": 1}')
    (tmp_path / "a.csv").write_text("id,prompt\n7,Hi")
    assert read_prompts(tmp_path / "a.jsonl") == ["Hi"]
    assert "not id, max_tokens" in caplog.text
    with pytest.raises(SaguaroError, match="is a table"):
        read_prompts(tmp_path / "a.csv")
