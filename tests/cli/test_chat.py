import json

import pytest


@pytest.fixture
def chat(saguaro, target, says, tmp_path, monkeypatch):
    """Types these lines to a model that answers "ok". Gives the output and the errors."""
    monkeypatch.chdir(tmp_path)
    says("ok")

    def run(*lines, flags=()):
        code, shown, errors = saguaro("chat", target, *flags, stdin="\n".join(lines).encode(errors="surrogateescape"))
        assert code == 0
        return shown, errors

    return run


def test_commands_are_not_sent_to_the_model(chat, asked):
    commands = ["/clera", "/sav my file", "/", "/retry", "/save", "/clear all", "caf\udce9"]
    _, errors = chat(*commands, "/help", "/usr/bin is what?", "/clear", "\\/tmp is full", "/exit", "unread")
    assert asked == ["[user]/usr/bin is what?", "[user]/tmp is full"]
    assert errors.count("Error: ") == len(commands)
    assert "did you mean '/save'?" in errors
    assert "/load FILE" in errors


def test_the_system_message_changes_and_outlives_clear(chat, asked):
    _, errors = chat("/system", "a", "/system New.", "b", "/clear", "c", "/system -", "d", flags=["--system", "Old."])
    assert "The system message is: Old." in errors
    assert asked == [
        "[system]Old.[user]a",
        "[system]New.[user]a[assistant]ok[user]b",
        "[system]New.[user]c",
        "[user]c[assistant]ok[user]d",
    ]


def test_retry_replaces_the_answer_with_another_even_under_a_seed(saguaro, target, asked, tmp_path):
    typed = f"a\n/retry\n/save {tmp_path / 'chat.json'}".encode()
    shown = saguaro("chat", target, "--seed", 3, "--max-tokens", 12, stdin=typed)[1]
    _, answer = json.loads((tmp_path / "chat.json").read_text())["messages"]
    assert asked == ["[user]a", "[user]a"]
    assert shown.endswith(answer["content"] + "\n")
    assert not shown.startswith(answer["content"])


def test_a_saved_chat_goes_on_and_is_saved_again(chat, asked, tmp_path):
    chat("/system S", "é", "/save 'my chat.json'")
    chat("other", "/load my chat.json", "b", "/save my chat.json")
    assert asked[-1] == "[system]S[user]é[assistant]ok[user]b"
    saved = json.loads((tmp_path / "my chat.json").read_text())
    assert saved["version"] == 1
    assert [message["content"] for message in saved["messages"]] == ["S", "é", "ok", "b", "ok"]


def test_save_overwrites_nothing_but_its_own_chat(chat, tmp_path):
    files = {"notes.txt": "mine", "request.json": '{"model": "m", "messages": [{"role": "user", "content": "q"}]}'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    lines = ["a", "/save notes.txt", "/save one.json", "/clear", "b", "/save one.json", "/save ."]
    _, errors = chat(*lines, "/load request.json", "/retry", "/save request.json", "/save no/folder")
    assert errors.count("exists, and does not hold this chat") == 4
    assert "cannot write" in errors
    assert {name: (tmp_path / name).read_text() for name in files} == files
    assert json.loads((tmp_path / "one.json").read_text())["messages"][0]["content"] == "a"


def test_a_file_that_cannot_be_loaded_leaves_the_chat_as_it_was(chat, asked, tmp_path):
    files = {
        "not valid JSON": '{"version": 1, "mess',
        "is of version 2": '{"version": 2, "messages": []}',
        "no list of messages": "{}",
        "message 0 needs a role": '[{"content": "a"}]',
    }
    for number, text in enumerate(files.values()):
        (tmp_path / str(number)).write_text(text)
    _, errors = chat("a", *(f"/load {number}" for number in range(5)), "b")
    assert all(reason in errors for reason in (*files, "cannot read"))
    assert asked[-1] == "[user]a[assistant]ok[user]b"


def test_a_full_context_drops_the_oldest_turns_and_says_so(chat, asked, tmp_path):
    a, b, c = (letter * 40 for letter in "abc")
    shown, errors = chat(a, b, "x" * 300, c, "/save all.json", flags=["--max-model-len", 200, "--system", "S"])
    assert shown == "ok\n" * 3
    assert asked[1:] == [f"[system]S[user]{a}[assistant]ok[user]{b}", f"[system]S[user]{b}[assistant]ok[user]{c}"]
    assert errors.count("no longer sees the oldest 1 turn") == errors.count("too long") == 1
    assert len(json.loads((tmp_path / "all.json").read_text())["messages"]) == 7


def test_an_answer_that_the_context_cuts_short_says_so(chat, says):
    says("x" * 100)
    assert "cut short by the end of the context" in chat("a", flags=["--max-model-len", 64])[1]


def test_reasoning_is_shown_apart_from_the_answer(chat, says, tmp_path):
    says("<think>\nlet me see\n</think>\n\nyes")
    shown, errors = chat("a", "/save chat.json")
    assert shown == "yes\n"
    assert "let me see\n\n" in errors
    answer = json.loads((tmp_path / "chat.json").read_text())["messages"][-1]
    assert answer == {"role": "assistant", "content": "yes", "reasoning": "let me see"}
