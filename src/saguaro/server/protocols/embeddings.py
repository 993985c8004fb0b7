"""Embeddings as OpenAI and Ollama serve them, and reranking as Cohere and Jina do."""

import asyncio
import base64
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from saguaro.arrays import Floats
from saguaro.cancellation import checkpoint
from saguaro.checkpoints.encoders import EncoderKind
from saguaro.codec import fields, limits
from saguaro.codec.bodies import Body, Many, Object
from saguaro.codec.refusal import Refusal
from saguaro.embeddings.batcher import Batcher
from saguaro.embeddings.encoder import Input, shortened
from saguaro.errors import PromptError
from saguaro.server.json_response import JsonResponse
from saguaro.server.metrics import EncoderMetrics
from saguaro.server.preprocessing import PreprocessingRoute
from saguaro.server.protocols.ollama_input import OllamaBody
from saguaro.server.settings import ListedModel, chosen

PATHS = ("/v1/embeddings", "/api/embed", "/api/embeddings", "/v1/rerank", "/v2/rerank", "/rerank")

# From a result for each input, and the count of their tokens, to the reply.
Writer = Callable[[list[Floats], int], Object]


class Embeddings(Body):
    UNSUPPORTED = fields.EMBEDDINGS

    model: str | None = None
    input: str | Many[int] | Many[str] | Many[Many[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = None
    truncate_prompt_tokens: Literal[-1] | None = Field(None, description="-1 cuts what is too long, as in vLLM.")


class OllamaEmbed(OllamaBody):
    model: str | None = None
    input: str | Many[str] | None = None
    truncate: bool | None = None
    dimensions: int | None = None


class OllamaEmbeddings(OllamaBody):
    model: str | None = None
    prompt: str | None = None


class Document(Body):
    text: str


class Rerank(Body):
    UNSUPPORTED = fields.EMBEDDINGS

    model: str | None = None
    query: str
    documents: Many[str | Document]
    top_n: Annotated[int, Field(ge=0)] | None = None
    return_documents: bool | None = None


def routes(model: ListedModel, batcher: Batcher, metrics: EncoderMetrics, max_queue: int) -> APIRouter:
    router = APIRouter(route_class=PreprocessingRoute)
    encoder = batcher.encoder

    def respond(name: str | None, kind: EncoderKind, given: Sequence[Any], cuts: bool, write: Writer) -> Response:
        chosen([model], name)
        encoder.check_kind(kind)
        if len(given) > limits.INPUTS:
            raise Refusal(400, f"there are more than {limits.INPUTS} inputs", "input")
        if metrics.running > max_queue:
            raise Refusal(429, "the queue is full; try again soon", code="queue_full")
        inputs = []
        for index, own in enumerate(given):
            checkpoint()
            try:
                inputs.append(encoder.input(own, cuts))
            except PromptError as error:
                error.args = (f"input {index}: {error}",)
                raise
        return _Encoding(batcher, metrics, inputs, write)

    @router.post("/v1/embeddings")
    def embeddings(body: Embeddings) -> Response:
        is_several = isinstance(body.input, list) and body.input and not isinstance(body.input[0], int)
        given: Any = body.input if is_several else [body.input]
        if not all(given):
            raise Refusal(400, "an input is empty", "input")

        def write(vectors: list[Floats], tokens: int) -> Object:
            data = [_entry(index, vector, body) for index, vector in enumerate(vectors)]
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return {"object": "list", "model": model.name, "data": data, "usage": usage}

        return respond(body.model, "embedding", given, body.truncate_prompt_tokens is not None, write)

    @router.post("/api/embed")
    def ollama_embed(body: OllamaEmbed) -> Response:
        start_ns = time.perf_counter_ns()
        given = [body.input] if body.input and isinstance(body.input, str) else body.input or []

        def write(vectors: list[Floats], tokens: int) -> Object:
            # Ollama passes over a number of dimensions that would not shorten a vector.
            wanted = max(0, body.dimensions or 0)
            lists = [shortened(vector, min(wanted, len(vector)) or None).tolist() for vector in vectors]
            times = {"total_duration": time.perf_counter_ns() - start_ns, "load_duration": 0}
            return {"model": model.name, "embeddings": lists, "prompt_eval_count": tokens, **times}

        return respond(body.model, "embedding", given, body.truncate is not False, write)

    @router.post("/api/embeddings")
    def ollama_embeddings(body: OllamaEmbeddings) -> Response:
        def write(vectors: list[Floats], tokens: int) -> Object:
            return {"embedding": vectors[0].tolist() if vectors else []}

        return respond(body.model, "embedding", [body.prompt] if body.prompt else [], False, write)

    @router.post("/v1/rerank")
    @router.post("/v2/rerank", include_in_schema=False)
    @router.post("/rerank", include_in_schema=False)
    def rerank(body: Rerank) -> Response:
        texts = [own if isinstance(own, str) else own.text for own in body.documents]

        def write(scores: list[Floats], tokens: int) -> Object:
            best_first = sorted(range(len(texts)), key=lambda index: -scores[index])[: body.top_n or None]
            results: list[Object] = [{"index": index, "relevance_score": float(scores[index])} for index in best_first]
            if body.return_documents is not False:
                results = [own | {"document": {"text": texts[own["index"]]}} for own in results]
            head = {"id": f"rerank-{secrets.token_hex(12)}", "model": model.name}
            return {**head, "results": results, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}

        return respond(body.model, "rerank", [(body.query, text) for text in texts], True, write)

    return router


def _entry(index: int, vector: Floats, body: Embeddings) -> Object:
    own = vector if body.dimensions is None else shortened(vector, body.dimensions)
    is_packed = body.encoding_format == "base64"
    numbers = base64.b64encode(own.astype("<f4").tobytes()).decode() if is_packed else own.tolist()
    return {"object": "embedding", "index": index, "embedding": numbers}


class _Encoding(Response):
    """Runs the inputs for as long as their client is there."""

    def __init__(self, batcher: Batcher, metrics: EncoderMetrics, inputs: list[Input], write: Writer) -> None:
        super().__init__()
        self._batcher = batcher
        self._metrics = metrics
        self._inputs = inputs
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tokens = sum(len(own.tokens) for own in self._inputs)
        running: asyncio.Future[Any] = asyncio.wrap_future(self._batcher.submit(self._inputs))
        leaving = asyncio.ensure_future(receive())  # the body has been read, so only a disconnect can come
        self._metrics.running += 1
        try:
            await asyncio.wait([running, leaving], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                response = await asyncio.to_thread(lambda: JsonResponse(self._write(running.result(), tokens)))
                self._metrics.finished(tokens)
                await asyncio.wait_for(response(scope, receive, send), limits.STALL_S)
        except TimeoutError:
            pass  # the client has stopped reading
        finally:
            self._metrics.running -= 1
            running.cancel()
            leaving.cancel()
