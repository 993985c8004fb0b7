"""The model that a body is answered by."""

from dataclasses import dataclass, replace
from typing import Any

from saguaro.codec.bodies import check_schemas
from saguaro.engine.input_processor import InputProcessor, Prompt, Request
from saguaro.request import SamplingParams


@dataclass(frozen=True)
class ServedModel:
    name: str
    input_processor: InputProcessor
    defaults: SamplingParams  # for what a body leaves out

    def params(self, **given: Any) -> SamplingParams:
        check_schemas(given.get("structured_outputs"), "response_format")
        given["stop"] = given.get("stop") or None
        if given.get("top_p") == 0:  # the APIs allow it, for the likeliest token alone
            given["top_p"] = 1e-9
        return replace(self.defaults, **{name: value for name, value in given.items() if value is not None})

    def requests(self, prompts: list[Prompt], params: SamplingParams, must_fit: int | None = None) -> list[Request]:
        """A reply ends where the context does. A server adds its limits, and sees that `must_fit` tokens would fit."""
        return self.input_processor.requests(prompts, [params] * len(prompts))
