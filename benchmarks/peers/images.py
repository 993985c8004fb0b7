"""A model that sees, against transformers and llama-server: first tokens, decoding, and equality of the text."""

import argparse
import base64
import json
import shlex
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import httpx
import torch
import transformers
from PIL import Image

from benchmarks.peers.tune_llama_cpp import start
from saguaro import LLM, SamplingParams

TOKENS = 32
GREEDY = SamplingParams(temperature=0, max_tokens=TOKENS, min_tokens=TOKENS)


class Answer(NamedTuple):
    first_token_s: float
    tokens_per_second: float


class Clock(transformers.LogitsProcessor):
    """Notes when each token's scores come, and keeps them."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.scores: list[torch.Tensor] = []

    def __call__(self, ids: Any, scores: Any) -> Any:
        self.times.append(time.perf_counter())
        self.scores.append(scores[0])
        return scores


def chat_about(picture: Path, question: str) -> list[dict[str, Any]]:
    url = f"data:image/png;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


class Oracle:
    def __init__(self, name: str) -> None:
        self._processor: Any = transformers.AutoProcessor.from_pretrained(name)
        self._model: Any = transformers.AutoModelForImageTextToText.from_pretrained(name)

    def answer(self, picture: Path, question: str) -> tuple[Answer, list[int], list[torch.Tensor]]:
        """Also the prompt's tokens, and the scores at each place of the reply."""
        clock, begun = Clock(), time.perf_counter()
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=text, images=[Image.open(picture)], return_tensors="pt")
        lengths = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS}
        self._model.generate(**inputs, **lengths, do_sample=False, use_cache=True, logits_processor=[clock])
        answer = Answer(clock.times[0] - begun, (TOKENS - 1) / (clock.times[-1] - clock.times[0]))
        return answer, inputs["input_ids"][0].tolist(), clock.scores


def first_difference(tokens: list[int], scores: list[torch.Tensor]) -> dict[str, float] | None:
    """Where it is, and by how much transformers prefers its own token there."""
    for place, (token, row) in enumerate(zip(tokens, scores, strict=True)):
        if token != row.argmax():
            return {"place": place, "margin": float(row.max() - row[token])}
    return None


def peers_answer(url: str, chat: list[dict[str, Any]]) -> Answer:
    body = {"messages": chat, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
    begun = time.perf_counter()
    timings = httpx.post(f"{url}/chat/completions", json=body, timeout=None, trust_env=False).json()["timings"]
    return Answer(time.perf_counter() - begun - timings["predicted_ms"] / 1000, timings["predicted_per_second"])


def same_in_every_mode(options: argparse.Namespace, ours: LLM, chats: list[Any], expected: list[list[int]]) -> bool:
    """In one batch. The tower is slow, so it runs again for one picture only, and the others' rows are handed over."""
    reader: Any = ours._parts.input_processor.image_reader
    is_same = True
    for mode in ("ar", "sd", "ssd"):
        with LLM(options.model, options.draft, mode=mode) as llm:
            other: Any = llm._parts.input_processor.image_reader
            other._rows.update(list(reader._rows.items())[mode == "ssd" :])
            is_same &= [result.outputs[0].token_ids for result in llm.chat(chats, GREEDY)] == expected
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pictures", type=Path, nargs="+", help="the first also warms up")
    parser.add_argument("--question", default="Describe this picture.")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="only for comparing the modes")
    parser.add_argument("--peer", help="a llama-server command, with --mmproj")
    parser.add_argument("--peer-pictures", type=int, default=2)
    options = parser.parse_args()
    answers: dict[str, list[Answer]] = {"saguaro": [], "transformers": [], "peer": []}
    chats = [chat_about(picture, options.question) for picture in options.pictures]
    tokens, differences = [], []
    with LLM(options.model) as ours, ExitStack() as stack:
        oracle = Oracle(options.model)
        peer = options.peer and start([*shlex.split(options.peer), "-c", "4096"], "peer", stack, False)
        for index, (picture, chat) in enumerate(zip(options.pictures, chats, strict=True)):
            [result] = ours.chat(chat, GREEDY)
            answers["saguaro"].append(Answer(result.stats.ttft_s, result.stats.tokens_per_second))
            answer, prompt, scores = oracle.answer(picture, options.question)
            answers["transformers"].append(answer)
            if peer and 0 < index <= options.peer_pictures:
                answers["peer"].append(peers_answer(peer.url, chat))
            if prompt != result.prompt_token_ids:
                raise SystemExit(f"the prompts for {picture} differ")
            tokens.append(result.outputs[0].token_ids)
            differences.append(first_difference(tokens[-1], scores))
        print(json.dumps({"differences": differences, "answers": answers}), flush=True)
        for name, own in answers.items():
            if timed := own if name == "peer" else own[1:]:
                print(name, Answer(*(round(median(column), 2) for column in zip(*timed, strict=True))), flush=True)
        print(json.dumps({"same_in_every_mode": same_in_every_mode(options, ours, chats, tokens)}))


if __name__ == "__main__":
    main()
