"""The parts of a conversation that are images, and the files that they may name."""

import base64
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from saguaro.errors import PromptError
from saguaro.json_types import Json, JsonObject
from saguaro.vision.files import MAX_BYTES, ImageFile

# As OpenAI, transformers and vLLM name a part. Each has the data under a key of the same name.
_KINDS = ("image_url", "image", "image_pil")
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+:", re.IGNORECASE)


def image_part(url: str) -> JsonObject:
    return {"type": "image_url", "image_url": {"url": url}}


def base64_part(data: str) -> JsonObject:
    """The type of an image is told from its data."""
    return image_part(data if data.startswith("data:") else f"data:;base64,{data}")


def is_image(part: Json) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


def checked_part(path: Path) -> JsonObject:
    """A user's file as a part that can be saved, once it is known to be a whole image."""
    data = _read(path)
    try:
        file = ImageFile(data)
        file.pixels()
    except PromptError as error:
        raise PromptError(f"{path}: {error}") from None
    return image_part(f"data:{file.media_type};base64,{base64.b64encode(data).decode()}")


def with_files_read(messages: Json, folder: Path) -> Json:
    """For the library and the commands. The server never calls it, so its clients can name no file."""

    def read(part: Json, index: int) -> Json:
        path = _path_of(part, folder)
        return part if path is None else {"type": "image", "image": _read(path)}

    return with_each_image(messages, read)


def named_files(messages: Json, folder: Path) -> list[Path]:
    found = []
    with_each_image(messages, lambda part, index: found.append(_path_of(part, folder)))
    return [path for path in found if path is not None]


def without_images(messages: Json) -> Json:
    return with_each_image(messages, lambda part, index: {"type": "text", "text": ""})


def with_each_image(messages: Json, change: Callable[[Json, int], Json]) -> Json:
    """`change` gets each image's part and its message's index. What is no conversation is left for `normalize`."""
    if not isinstance(messages, list | tuple):
        return messages
    changed = list(messages)
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list) and any(map(is_image, content)):
            changed[index] = {**message, "content": [change(own, index) if is_image(own) else own for own in content]}
    return changed


def source_of(part: Json) -> Any:
    given = (part.get(key) for key in (part["type"], "url", "path"))
    source = next((own for own in given if own is not None), None)
    return source.get("url") if isinstance(source, Mapping) else source


def _path_of(part: Json, folder: Path) -> Path | None:
    source = source_of(part)
    if isinstance(source, str) and source.startswith("file://"):
        source = unquote(source.removeprefix("file://"))
    if isinstance(source, Path) or (isinstance(source, str) and not _URL.match(source)):
        return folder / Path(source).expanduser()
    return None


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise PromptError(f"cannot read the image {path!s:.200}: {getattr(error, 'strerror', error)}") from None
