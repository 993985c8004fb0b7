"""What a server tells its clients about a model."""

from typing import Protocol

import msgspec

from saguaro.chat.template import ChatTemplate
from saguaro.checkpoints.checkpoint import Checkpoint
from saguaro.checkpoints.digest import model_files
from saguaro.checkpoints.encoders import EncoderFiles
from saguaro.server.settings import ListedModel
from saguaro.text import infill
from saguaro.text.tokenizer import Tokenizer


class Card(msgspec.Struct, tag=True):
    """A field keeps its default where it is not known."""

    capabilities: list[str] = []  # in Ollama's words, and "rerank"
    max_length: int | None = None
    size_bytes: int = 0  # of its files
    format: str = ""
    parameters: int = 0
    system: str | None = None  # the checkpoint's own
    problem: str | None = None  # why it cannot be opened


class Residence(msgspec.Struct):
    """Of a model that is loaded."""

    size_bytes: int  # in the host's memory and on cards together
    card_bytes: int
    idle_limit_s: float  # from now until it leaves, if no request comes


class Catalog(Protocol):
    models: list[ListedModel]

    async def card(self, model: ListedModel) -> Card: ...

    def residence(self, model: ListedModel) -> Residence | None: ...


def decoder_card(checkpoint: Checkpoint, tokenizer: Tokenizer, template: ChatTemplate, max_length: int) -> Card:
    chats = tokenizer.has_chat_template
    able = {
        "completion": True,
        "tools": chats,
        "thinking": chats and template.thinks,
        "vision": chats and checkpoint.tower is not None and checkpoint.tower.is_here,
        "insert": infill.marks_of(tokenizer) is not None,
    }
    return Card(
        capabilities=[name for name, is_able in able.items() if is_able],
        max_length=max_length,
        size_bytes=sum(path.stat().st_size for path in model_files(checkpoint.location) if path.exists()),
        format="safetensors" if checkpoint.location.is_dir() else "gguf",
        parameters=checkpoint.architecture.parameters,
        system=checkpoint.system,
    )


def encoder_card(files: EncoderFiles, max_length: int | None) -> Card:
    return Card([files.kind], max_length, files.size_bytes, "safetensors")
