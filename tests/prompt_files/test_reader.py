import json

import pytest

from saguaro import SaguaroError
from saguaro.prompt_files.reader import parse_rows, read_prompts
from saguaro.text.files import decode_text

PROMPTS = ["Où est la gare ?", "你好\u2028again", "{braces} stay"]
FORMS = {
    "p.txt": "\n".join(PROMPTS),
    "p.jsonl": "\n".join(json.dumps({"id": 1, "prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS),
    "lines": "\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS),
    "p.json": json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=2),
    "p.csv": "id,prompt\n" + "\n".join(f'7,"{prompt}"' for prompt in PROMPTS),
    "unicode.txt": "id\tprompt\n" + "\n".join(f"7\t{prompt}" for prompt in PROMPTS),
}


def parse_prompts(data, name):
    return [row.prompt() for row in parse_rows(decode_text(data, name), name)]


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
        (b'[{"prompt": "a"},\n{"prompt": "b"}', "line 1: not valid JSON"),
        (b'id,prompt\n1,a\n2,"b\n3,c', "line 3: a cell that opens with a quote"),
        (b"id,prompt,ID\n1,a,2", "2 columns named id"),
        (b"id,prompt\n1,a, b", "line 2: it has 3 cells and the header 2"),
        (b" \n", "holds no prompts"),
    ],
)
def test_a_bad_file_names_the_cause(data, message, tmp_path):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(SaguaroError, match=message):
        read_prompts(tmp_path / "prompts")


def test_a_benchmark_names_what_it_does_not_read(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text('{"id": 7, "prompt": "Hi", "max_tokens": 1}')
    assert read_prompts(tmp_path / "a.jsonl") == ["Hi"]
    assert "not id, max_tokens" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt,temperature,max_tokens,ignore_eos\n007,"a, ""b"";\nc",0.5,64,true\n',
        'sep=;\nID;Prompt;Temperature;Max tokens;Ignore EOS;;\n007;"a, ""b"";\nc";0,5;64;TRUE;;\n;;;;;;\n',
        'My prompts\n\nid\tprompt\ttemperature\tmax_tokens\tignore_eos\n007\t"a, ""b"";\nc"\t.5\t64.0\tTrue',
        '"id", "prompt", "temperature", "max_tokens", "ignore_eos"\n"007", "a, ""b"";\nc", "0.5", "64", "true"',
    ],
)
def test_a_table_as_spreadsheets_save_it(text):
    [row] = parse_rows(text, "p.csv")
    assert row.fields == {"id": "007", "prompt": 'a, "b";\nc', "temperature": 0.5, "max_tokens": 64, "ignore_eos": True}


def test_a_count_with_a_thousands_mark_is_not_guessed():
    rows = parse_rows("prompt;max_tokens\na;1.000\nb;1,000\nc;", "p.csv")
    assert [row.fields["max_tokens"] for row in rows] == ["1.000", "1,000", None]


def test_one_column_keeps_its_commas_and_a_cell_may_be_long():
    long = "x" * 200_000
    assert parse_prompts(f'prompt\nOne, two; three\n"a, b"\n{long}'.encode(), "p.csv") == [
        "One, two; three",
        "a, b",
        long,
    ]


def test_a_sentence_is_no_header():
    assert parse_prompts(b"Define role, prompt, and reply\nb", "p.txt") == ["Define role, prompt, and reply", "b"]


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("p.csv", 'Title\nid,prompt\n1,"a\nb"\n\n2,c', [3, 6]),
        ("p.json", '[\n {\n  "prompt": "a"\n },\n "b"\n]', [2, 5]),
        ("p.jsonl", '{"prompt": "a\n\n{"prompt": "b"}\n{oops', [1, 3, 4]),
    ],
)
def test_a_row_knows_its_line(name, text, lines):
    assert [row.place for row in parse_rows(text, name)] == [f"{name}, line {line}" for line in lines]


@pytest.mark.parametrize(
    ("name", "text"), [("p.csv", "Question,prompt\na,b"), ("p.jsonl", '{"question": "a", "prompt": "b"}')]
)
def test_the_prompt_may_have_another_name(name, text):
    assert parse_rows(text, name, "question")[0].fields == {"prompt": "a", "input_prompt": "b"}


def test_a_table_without_a_prompt_column_says_what_it_has():
    with pytest.raises(SaguaroError, match=r"starts with 'id,question'.*--prompt-field"):
        parse_rows("id,question\n1,a", "p.csv")


def test_the_work_on_a_bad_line_does_not_grow_with_the_file(monkeypatch):
    """An error of Python's decoder counts the lines of all the text that it was given."""
    seen, make_error = [], json.JSONDecodeError.__init__

    def noted(error, message, text, position):
        seen.append(position)
        make_error(error, message, text, position)

    monkeypatch.setattr(json.JSONDecodeError, "__init__", noted)
    rows = parse_rows(f"{ {'prompt': 'a'} }\n" * 8000, "p.jsonl")
    assert len(rows) == 8000
    assert sum(seen) <= 20 * 8000


def test_a_value_of_any_length_is_read_whole():
    for length in range(4050, 4100):
        lines = [{"prompt": "x" * length, "a": False, "b": "\U0001f335", "c": -1.5e-10}, 10**length]
        rows = parse_rows("\n".join(map(json.dumps, lines * 2)), "p.jsonl")
        assert [row.fields for row in rows] == [lines[0], {"prompt": lines[1]}] * 2
