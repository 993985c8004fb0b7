"""The tokenizer's routes, as vLLM has them."""

from fastapi import APIRouter
from pydantic import Field

from saguaro.codec import fields, limits
from saguaro.codec.bodies import Body, Many, Messages, Object
from saguaro.codec.chat_completions import Conversation
from saguaro.codec.refusal import Refusal
from saguaro.server.json_response import JsonResponse
from saguaro.server.preprocessing import PreprocessingRoute
from saguaro.server.service import Service


class Tokenize(Conversation):
    UNSUPPORTED = fields.TOKENIZE

    prompt: str | None = None
    messages: Messages[Object] | None = None
    add_special_tokens: bool | None = None


class Detokenize(Body):
    tokens: Many[int] = Field(max_length=limits.TOKENIZED)


def routes(service: Service) -> APIRouter:
    router = APIRouter(route_class=PreprocessingRoute)
    input_processor = service.input_processor

    @router.post("/tokenize")
    def tokenize(body: Tokenize) -> JsonResponse:
        if (body.prompt is None) == (body.messages is None):
            raise Refusal(400, "give either prompt or messages", "prompt")
        if body.messages is None:
            tokens = service.tokenize(body.prompt or "", body.add_special_tokens is not False)
        else:
            added = input_processor.tokenizer.encode("") if body.add_special_tokens else []
            tokens = added + service.tokenize(body.chat(body.messages))
        return JsonResponse({"tokens": tokens, "count": len(tokens), "max_model_len": input_processor.max_length})

    @router.post("/detokenize")
    def detokenize(body: Detokenize) -> JsonResponse:
        if not all(0 <= token < input_processor.vocab for token in body.tokens):
            raise Refusal(400, f"token ids run from 0 to {input_processor.vocab - 1}", "tokens")
        return JsonResponse({"prompt": input_processor.tokenizer.decode_long(body.tokens)})

    @router.get("/tokenizer_info")
    def tokenizer_info() -> JsonResponse:
        names = ("eos_token", "bos_token", "pad_token", "chat_template")
        return JsonResponse({name: getattr(input_processor.tokenizer.wrapped, name) for name in names})

    return router
