"""Control codes are spelt out on a terminal, and exact anywhere else."""

import io
import json
import shutil
import sys

import pytest

from saguaro.cli.streams import guarded_streams

CODES = "a\x1b]0;title\x07\x1b[31m\x9b2J\x7f\x08\r\u202e\u2066\té\u200d"
SPELT = r"a\u001b]0;title\u0007\u001b[31m\u009b2J\u007f\u0008\u000d\u202e\u2066" + "\té\u200d"


@pytest.fixture
def terminal(capsys, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda stream: True)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_pipe_gets_the_exact_text(saguaro, target, says, command):
    says(CODES)
    assert saguaro(command, target, stdin=b"hi")[1] == CODES + "\n"


@pytest.mark.parametrize("command", [["generate"], ["generate", "--n", 2], ["chat"]])
def test_an_answer_on_a_terminal(saguaro, target, says, terminal, command):
    says(CODES)
    shown = saguaro(*command, target, stdin=b"hi")[1]
    assert SPELT in shown
    assert "\x1b" not in shown


def test_json_on_a_terminal_means_the_same(saguaro, target, says, terminal):
    says(CODES)
    shown = saguaro("generate", target, "hi", "--json")[1]
    assert "\x7f" not in shown
    assert json.loads(shown)["outputs"][0]["text"] == CODES


def test_reasoning(saguaro, target, says, request):
    says(f"<think>{CODES}</think>yes")
    assert CODES in saguaro("chat", target, stdin=b"hi")[2]
    request.getfixturevalue("terminal")
    errors = saguaro("chat", target, stdin=b"hi")[2]
    assert all(spelt in errors for spelt in (r"\u001b", r"\u009b", r"\u202e"))
    assert not any(code in errors for code in "\x07\x9b\u202e")


def test_a_file_that_is_quoted_in_warnings_and_errors(saguaro, target, terminal, tmp_path):
    """With --output, errors come while the progress bar stands in for standard error."""
    prompts, template = tmp_path / "in.jsonl", "{{ raise_exception(messages[-1].content) }}"
    body = {"messages": [{"role": "user", "content": "said\x9b\u202e"}], "key\x9b\u202e": 1}
    prompts.write_text(json.dumps({"custom_id": "a", "body": body}))
    flags = ["--prompts", prompts, "--output", tmp_path / "out.jsonl", "--chat-template", template]
    errors = saguaro("generate", target, *flags)[2]
    assert r"key\u009b\u202e" in errors
    assert r"said\u009b\u202e" in errors
    assert r"gone\u0007" in saguaro("generate", target, "--prompts", "gone\x07")[2]


def test_a_pipe_gets_every_character_whatever_the_locale(monkeypatch):
    pipe = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(pipe, "latin-1"))
    with guarded_streams():
        print("你好")
    assert pipe.getvalue().decode() == "你好\n"


@pytest.mark.parametrize("name", ["m[/old]", "m\x1b]0;title\x07\u202e", ":smile:"])
def test_a_models_path_and_a_stray_argument_stay_text(saguaro, target, terminal, tmp_path, name):
    model = shutil.copytree(target, tmp_path / name)
    code, _, errors = saguaro("generate", model, "hi", "--max-tokens", 1)
    assert code == 0
    code, _, usage = saguaro("generate", model, "hi", name)
    assert code == 2
    variant = f"chat_template={name}{{{{ messages[0].content }}}}"
    code, table, _ = saguaro("bench", target, "--num-prompts", 1, "--max-tokens", 2, "--variant", variant)
    assert code == 0
    assert not any(
        mark in errors + usage + table for mark in "\x07\u202e\N{SMILING FACE WITH OPEN MOUTH AND SMILING EYES}"
    )
