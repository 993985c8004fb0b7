import pytest

from saguaro.text.reply import Parts, ReplyParser

CALL, F = '{"name": "f", "arguments": {"a": "</tool_call> é"}}', ("f", '{"a": "</tool_call> é"}')


def parsed(pieces, **options):
    parser, total = ReplyParser(**options), Parts()
    for index, piece in enumerate(pieces, 1):
        parts = parser.feed(piece, index == len(pieces))
        total = Parts(total.reasoning + parts.reasoning, total.answer + parts.answer, total.calls + parts.calls)
    return total


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" a <think> b \n", {}, Parts("", " a <think> b \n")),
        ("\n<think>\nx </thin y\n</think>\n\nz ", {}, Parts("x </thin y", "z ")),
        ("x\n</think>y", {"thinking": True}, Parts("x", "y")),
        ("<think>cut off", {}, Parts("cut off")),
        (f"<tool_call>{CALL}</tool_call>", {}, Parts("", f"<tool_call>{CALL}</tool_call>")),
        (
            f"a <b\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n",
            {"tools": "f"},
            Parts("", "a <b", [F, F]),
        ),
        (f"<tool_call>{CALL}</tool_call> then \n", {"tools": "f"}, Parts("", " then", [F])),
        (f"<think><tool_call>{CALL}</think><tool_call>{CALL}", {"tools": "f"}, Parts(f"<tool_call>{CALL}", "", [F])),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", {"tools": "f"}, Parts("", "", [F, F])),
        ("<tool_call>{oops}</tool_call>", {"tools": "f"}, Parts("", "<tool_call>{oops}</tool_call>")),
        ('<|python_tag|>{"name": "f", "parameters": "{}"}', {"tools": "f"}, Parts("", "", [("f", "{}")])),
        (' {"name": "Ann", "parameters": {}} ', {"tools": ["f"]}, Parts("", ' {"name": "Ann", "parameters": {}} ')),
    ],
)
def test_any_way_of_cutting_gives_the_same_parts(text, options, expected):
    for pieces in ([text], [*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
        assert parsed(pieces, **options) == expected, pieces
