"""Gets a conversation's images past the chat template.

Each image becomes a *key* in its message's text, a random word. The template is given the user's images as parts, so
that it places them as it would for transformers. Those that it has no place for, as in a tool's result, stay keys.
"""

import base64
import re
import secrets
from collections.abc import Callable, Iterator

from saguaro.cancellation import checkpoint
from saguaro.chat.conversation import IMAGE_KEY, Message, question_of
from saguaro.chat.images import source_of, with_each_image
from saguaro.errors import PromptError, PromptTooLong
from saguaro.json_types import Json, JsonObject
from saguaro.vision.files import ImageFile
from saguaro.vision.reader import ImageReader, Located

MAX_IMAGES = 256


class ImageKeys:
    """Those of one conversation."""

    def __init__(self, reader: ImageReader | None) -> None:
        self._reader = reader
        self._secret = f"z{secrets.token_hex(8)}"
        self._key = re.compile(rf"{self._secret}(\d+)([xb])")  # b is where the template wrote its placeholder
        self._files: list[ImageFile] = []

    def put_in(self, messages: Json) -> Json:
        """An image that cannot be read is refused in the question. Elsewhere it is left to become a note."""
        question = question_of(messages)

        def keyed(part: Json, index: int) -> Json:
            if len(self._files) == MAX_IMAGES:
                raise PromptError(f"there are more than {MAX_IMAGES} images")
            try:
                self._files.append(self._open(part))
            except PromptError as error:
                if index == question:
                    raise PromptError(f"message {index}: {error}") from None
                return part
            return {"type": IMAGE_KEY, "text": f"{self._secret}{len(self._files) - 1}x"}

        return with_each_image(messages, keyed)

    def rendered(self, render: Callable[[list[Message]], str], conversation: list[Message]) -> str:
        """The template's text, with a key wherever an image goes."""
        if not self._files or self._reader is None:
            return render(conversation)
        placeholder = self._reader.tower.family.placeholder
        order: list[str] = []
        try:
            first, *others = render([self._in_parts(message, order) for message in conversation]).split(placeholder)
            return first + "".join(f"{self._secret}{index}b{text}" for index, text in zip(order, others, strict=True))
        except Exception:  # it takes no parts, or drops some. A template is a program, and may raise anything.
            return render(conversation)

    def encoded(
        self, text: str, encode: Callable[[str], list[int]], image_id: Callable[[str], int], max_tokens: int | None
    ) -> tuple[str, list[int], list[Located]]:
        """The prompt's text as it may be shown, its tokens, and where each image lies among them."""
        if not self._files or self._reader is None:
            return text, encode(text), []
        family = self._reader.tower.family
        shown: list[str] = []
        tokens: list[int] = []
        located: list[Located] = []
        waiting = ""  # text that has not been encoded, since more may follow
        for piece in self._pieces(text):
            if isinstance(piece, ImageFile):
                located.append(Located(piece, self._reader.layout(piece), []))
            elif isinstance(piece, str):
                waiting += piece
                shown.append(piece)
            else:
                tokens += encode(waiting)
                waiting = ""
                located[-1].runs.append(range(len(tokens), len(tokens) + piece))
                tokens += [image_id(family.image_token)] * piece
                shown.append(family.image_token * piece)
                if max_tokens is not None and len(tokens) > max_tokens:
                    reason = f"the prompt is too long: with its images it has more than {max_tokens} tokens"
                    raise PromptTooLong(reason).measuring(None, max_tokens)
        return "".join(shown), tokens + encode(waiting), located

    def _pieces(self, text: str) -> Iterator[str | int | ImageFile]:
        """Texts, and each image before the pieces of its layout."""
        assert self._reader is not None
        first, *rest = self._key.split(text)
        yield first
        for index, kind, following in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            file = self._files[int(index)]
            before, after = self._reader.tower.family.around if kind == "x" else ("", "")
            yield from (file, before, *self._reader.layout(file).pieces, after + following)

    def _in_parts(self, message: Message, order: list[str]) -> Message:
        first, *rest = self._key.split(message["content"])
        if message["role"] != "user" or not rest:
            return message
        order += rest[::3]
        parts: list[JsonObject] = [{"type": "text", "text": first}]
        for text in rest[2::3]:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    def _open(self, part: Json) -> ImageFile:
        if self._reader is None or not self._reader.can_see():
            raise PromptError("this model cannot see images, and reads only text; a GGUF model sees through its mmproj")
        checkpoint()
        source = source_of(part)
        if isinstance(source, str):
            head, _, data = source.partition(",")
            if not (head.startswith("data:") and head.endswith(";base64")):
                raise PromptError(
                    "an image must come as inline data, such as data:image/png;base64,...; none is fetched"
                )
            try:
                source = base64.b64decode(data + "==", altchars=b"-_")
            except ValueError:
                raise PromptError("an image's data is not valid base64") from None
        file = ImageFile(source)
        self._reader.check(file)
        return file
