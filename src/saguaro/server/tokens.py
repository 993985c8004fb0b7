"""The tokenizer's routes, as vLLM has them."""

from fastapi import APIRouter

from saguaro.server.bodies import Body, Many, Object
from saguaro.server.protocols.chat_completions import Conversation
from saguaro.server.refusal import Json, Refusal
from saguaro.server.service import Service


class Tokenize(Conversation):
    prompt: str | None = None
    messages: Many[Object] | None = None
    add_special_tokens: bool | None = None


class Detokenize(Body):
    tokens: Many[int]


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    intake = service.intake

    @router.post("/tokenize")
    def tokenize(body: Tokenize) -> Json:
        if (body.prompt is None) == (body.messages is None):
            raise Refusal(400, "give either prompt or messages", "prompt")
        prompt = (body.prompt or "") if body.messages is None else body.chat(body.messages)
        tokens = intake.tokenize(prompt, body.add_special_tokens)
        return Json({"tokens": tokens, "count": len(tokens), "max_model_len": intake.max_length})

    @router.post("/detokenize")
    def detokenize(body: Detokenize) -> Json:
        if not all(0 <= token < intake.vocab for token in body.tokens):
            raise Refusal(400, f"token ids run from 0 to {intake.vocab - 1}", "tokens")
        return Json({"prompt": intake.tokenizer.decode(body.tokens)})

    @router.get("/tokenizer_info")
    def tokenizer_info() -> Json:
        names = ("eos_token", "bos_token", "pad_token", "chat_template")
        return Json({name: getattr(intake.tokenizer.wrapped, name) for name in names})

    return router
