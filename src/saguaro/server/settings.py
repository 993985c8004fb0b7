"""What the operator has said of a server, and of each model on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from saguaro.codec.refusal import Refusal


@dataclass(frozen=True)
class ServerSettings:
    api_key: str | None = None
    max_queue: int = 1024  # of each model
    allowed_origins: Sequence[str] = ()
    logs_requests: bool = True


@dataclass(frozen=True)
class ListedModel:
    name: str  # in the API
    settings: Mapping[str, Any]  # the keywords of Settings, with the model's source
    aliases: Sequence[str] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # defaults, which go before the checkpoint's
    system: str | None = None  # for a chat that brings no system message
    keep_alive_s: float | None = None  # how long it stays loaded without a request

    @property
    def root(self) -> str:
        return str(self.settings["model"])

    @property
    def names(self) -> list[str]:
        return [self.name, *self.aliases, *self.adapters]

    @property
    def adapters(self) -> Mapping[str, str]:
        """The source of each, by the name that a request gives as its model."""
        return self.settings.get("lora_modules") or {}

    def adapter_called(self, name: str | None) -> str | None:
        return next((own for own in self.adapters if untagged(own) == untagged(name or "")), None)

    def is_called(self, name: str) -> bool:
        return untagged(name) in map(untagged, self.names)


def untagged(name: str) -> str:
    """Ollama's clients add a tag to a name that has none."""
    return name.removesuffix(":latest")


def chosen(models: Sequence[ListedModel], name: str | None) -> ListedModel:
    """The model that a request names. It may name none if there is only one."""
    found = [model for model in models if not name or model.is_called(name)]
    if len(found) == 1:
        return found[0]
    served = ", ".join(repr(model.name) for model in models)
    if not name:
        raise Refusal(400, f"the request names no model; this server has {served:.2000}", "model")
    verb = "is" if len(models) == 1 else "are"
    raise Refusal(404, f"the model {name!r:.200} is not served here; {served:.2000} {verb}", "model", "model_not_found")
