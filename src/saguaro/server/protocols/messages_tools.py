"""The tools of a request to Anthropic's Messages API, as functions for the model."""

import re

from saguaro.chat.literals import as_json
from saguaro.codec.bodies import Body, Many, Name, Object, function_tool, object_schema
from saguaro.codec.refusal import Refusal

# Only Anthropic's servers can run these, so they are left out.
_RUN_BY_PROVIDER = ("web_search", "web_fetch", "code_execution", "advisor", "tool_search_tool")

_TEXT = {"type": "string"}
_WHOLE = {"type": "integer"}
_PAIR = {"type": "array", "items": _WHOLE}
_FILE_COMMANDS = ["view", "create", "str_replace", "insert"]
_FILE_ARGUMENTS = {
    "path": _TEXT,
    "view_range": _PAIR,
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _WHOLE,
    "insert_text": _TEXT,
}
_FILE_USAGE = (
    "view shows a folder, or a file's lines from the first to the last of view_range. create writes file_text. "
    "str_replace puts new_str for old_str, which must occur exactly once. insert adds insert_text after insert_line."
)
_ACTIONS = ["screenshot", "left_click", "right_click", "double_click", "mouse_move", "type", "key"]

# The client runs these, and sends no description or schema, since Claude knows them by their types.
_RUN_BY_CLIENT = {
    "bash": (
        "Runs a command in a lasting bash session, or restarts that session.",
        object_schema({"command": _TEXT, "restart": {"type": "boolean"}}),
    ),
    "text_editor": (
        f"Reads and edits files. {_FILE_USAGE}",
        object_schema({"command": _TEXT | {"enum": _FILE_COMMANDS}, **_FILE_ARGUMENTS}, "command", "path"),
    ),
    "memory": (
        f"Keeps notes between conversations, in files under /memories. {_FILE_USAGE} "
        "delete removes path, and rename moves old_path to new_path.",
        object_schema(
            {
                "command": _TEXT | {"enum": [*_FILE_COMMANDS, "delete", "rename"]},
                **_FILE_ARGUMENTS,
                "old_path": _TEXT,
                "new_path": _TEXT,
            },
            "command",
        ),
    ),
    "computer": (
        "Works a desktop's mouse and keyboard. coordinate is x and y in pixels, and text is what to type or the key.",
        object_schema({"action": _TEXT | {"enum": _ACTIONS}, "coordinate": _PAIR, "text": _TEXT}, "action"),
    ),
    "wait": (
        "Waits until a call that is still running has a result.",
        object_schema({"timeout_seconds": _WHOLE}),
    ),
}


class Tool(Body):
    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: Object | None = None
    input_examples: Many[Object] | None = None
    strict: bool | None = None

    @property
    def is_run_by_provider(self) -> bool:
        return (self.type or "").startswith(_RUN_BY_PROVIDER)

    def as_function(self) -> Object:
        description, schema = self._definition()
        if self.name is None:
            raise Refusal(400, "a tool needs a name", "tools")
        if self.input_examples:
            description = f"{description or ''}\nExamples of its input: {as_json(self.input_examples)}".lstrip()
        return function_tool(self.name, description, schema, self.strict)

    def _definition(self) -> tuple[str | None, Object | None]:
        if self.type in (None, "custom"):
            return self.description, self.input_schema
        undated = re.sub(r"_\d{8}$", "", self.type or "")
        if undated not in _RUN_BY_CLIENT:
            raise Refusal(400, f"tools of the type {self.type!r:.80} are not supported", "tools")
        return _RUN_BY_CLIENT[undated]
