"""What every protocol needs in order to turn a body into the engine's requests, and to answer with their output."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from starlette.responses import Response

from saguaro.engine.intake import Intake, Prompt, Request
from saguaro.request import SamplingParams
from saguaro.server import limits
from saguaro.server.delivery import Delivery
from saguaro.server.pump import Pump
from saguaro.server.refusal import Overflow, Refusal
from saguaro.server.replies import Reply


@dataclass(frozen=True)
class Site:
    model: str  # its name in the API
    root: str  # where it came from
    api_key: str | None = None
    max_queue: int = 1024
    allowed_origins: Sequence[str] = ()


@dataclass(frozen=True)
class Service:
    intake: Intake
    site: Site
    pump: Pump
    started_at: int = field(default_factory=lambda: int(time.time()))

    def check_model(self, name: str | None) -> None:
        # Ollama's clients add a tag to a name that has none.
        if name and name not in (self.site.model, f"{self.site.model}:latest"):
            message = f"the model {name!r:.200} is not served here; {self.site.model!r} is"
            raise Refusal(404, message, "model", "model_not_found")

    async def respond(self, model: str | None, prepare: Callable[[], Reply]) -> Response:
        self.check_model(model)
        self.pump.check_room(1)
        return Delivery(await asyncio.to_thread(prepare), self.pump)

    def params(self, **given: Any) -> SamplingParams:
        """What is not given comes from the checkpoint."""
        given["stop"] = given.get("stop") or None
        if given.get("top_p") == 0:  # the APIs allow it, for the likeliest token alone
            given["top_p"] = 1e-9
        params = replace(self.intake.defaults, **{name: value for name, value in given.items() if value is not None})
        if len(str(params.structured_outputs)) > limits.SCHEMA_CHARACTERS:
            raise Refusal(400, f"the schema is longer than {limits.SCHEMA_CHARACTERS} characters", "response_format")
        return params

    def requests(self, prompts: list[Prompt], params: SamplingParams, room_for: int | None = None) -> list[Request]:
        """A reply ends where the context does, unless the protocol promises `room_for` that many tokens."""
        if len(prompts) * params.n > limits.SEQUENCES:
            raise Refusal(400, f"the prompts times n make more than {limits.SEQUENCES} sequences", "prompt")
        requests = self.intake.requests(prompts, [params] * len(prompts))
        longest, limit = max(len(request.sequences[0].prompt) for request in requests), self.intake.max_length
        if longest + (room_for or 0) > limit:
            raise Overflow(longest, limit, f"the prompt has {longest} and max_tokens is {room_for}", "max_tokens")
        return requests
