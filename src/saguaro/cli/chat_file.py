"""A saved chat: {"version": 1, "messages": [...]}, with the messages in OpenAI's shape."""

import json
import os
from pathlib import Path

from saguaro.chat.conversation import Message, normalize
from saguaro.chat.images import without_images
from saguaro.cli import strict_json
from saguaro.errors import OptionError, PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.prompt_files.json_rows import TOO_DEEP, is_too_deep
from saguaro.text.files import read_text
from saguaro.writing import replace_whole

VERSION = 1


class ChatFiles:
    """The files of one conversation. It replaces only those that hold what it last saved or loaded there."""

    def __init__(self) -> None:
        self._contents: dict[Path, JsonObject] = {}

    def save(self, name: str, messages: list[Message]) -> Path:
        path = typed_path(name)
        if os.path.lexists(path) and not self._is_own(path):
            raise OptionError(f"{path} exists, and does not hold this chat; give another name, or delete it first")
        document = {"version": VERSION, "messages": messages}
        text = strict_json.dumps(document, indent=2) + "\n"
        try:
            replace_whole(path, text.encode())
        except OSError as error:
            raise OptionError(f"cannot write {path}: {error.strerror}") from None
        self._contents[path] = json.loads(text)
        return path

    def load(self, name: str) -> list[Message]:
        """Also takes the messages of a request, or a bare list of them."""
        path = typed_path(name)
        match _read_json(path):
            case {"version": version} if version != VERSION:
                raise PromptError(
                    f"{path} is of version {version!r:.20}; this release reads chats of version {VERSION}"
                )
            case {"messages": list(messages)} | list(messages):
                _check(messages, path)
                self._contents[path] = {"version": VERSION, "messages": messages}
                return list(messages)
        raise PromptError(f"{path} is no saved chat: it has no list of messages")

    def _is_own(self, path: Path) -> bool:
        try:
            return path in self._contents and _read_json(path) == self._contents[path]
        except PromptError:
            return False


def typed_path(name: str) -> Path:
    """A terminal puts quotes around the path of a file that is dropped on it."""
    if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"":
        name = name[1:-1]
    return Path(os.path.realpath(os.path.expanduser(name)))


def _read_json(path: Path) -> Json:
    text = read_text(path)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise PromptError(f"{path} is no saved chat: not valid JSON: {error}") from None
    if is_too_deep(document):
        raise PromptError(f"{path} is no saved chat: {TOO_DEEP}")
    return document


def _check(messages: list[Json], path: Path) -> None:
    try:
        if messages:
            normalize(without_images(messages))
    except PromptError as error:
        raise PromptError(f"{path}: {error}") from None
