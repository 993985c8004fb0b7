"""Decoding through the server against the library, in turns. Then tokens a round with and without a JSON schema."""

import argparse
import sys
from contextlib import ExitStack
from statistics import median

import httpx

from benchmarks.cpu.remote_delay import QUESTIONS
from benchmarks.peers.tune_llama_cpp import start
from saguaro import SamplingParams
from saguaro.bench.contestants import Local
from saguaro.bench.race import race
from saguaro.bench.report import paired_ratio
from saguaro.chat.template import Chat
from saguaro.config import Settings
from saguaro.launch.assembly import assemble

_FIELDS = {"name": "string", "country": "string", "population": "integer", "known_for": "string"}
_PROPERTIES = {name: {"type": kind} for name, kind in _FIELDS.items()}
SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": list(_FIELDS), "additionalProperties": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()
    # A fixed lookahead, so that both sides run the very same rounds.
    command = [
        sys.executable,
        "-m",
        "saguaro",
        "serve",
        options.model,
        "--draft",
        options.draft,
        "--mode=sd",
        "--lookahead=5",
    ]
    with ExitStack() as stack:
        server = start(command, "server", stack)
        library = Local(
            "library", stack.enter_context(assemble(Settings(options.model, options.draft, "sd", lookahead=5)))
        )
        groups = [[Chat([{"role": "user", "content": question}])] for question in QUESTIONS * options.repeats]
        runs = race([server, library], groups, SamplingParams(temperature=0, max_tokens=48, ignore_eos=True))
        speeds = [[run.decode_speed for run in own] for own in runs.values()]
        print("tokens/s: server {:.1f}, library {:.1f}".format(*map(median, speeds)))
        print("ratio, and the ends of its spread:", *paired_ratio(*speeds))

        for form in ({"type": "text"}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}):
            tokens = rounds = 0
            for city in ("Lima", "Oslo", "Hanoi", "Tucson"):
                messages = [{"role": "user", "content": f"Describe {city} in JSON, with {', '.join(_FIELDS)}."}]
                body = {"messages": messages, "temperature": 0, "max_tokens": 64, "response_format": form}
                reply = httpx.post(f"{server.url}/chat/completions", json=body, timeout=600).json()
                tokens += reply["usage"]["completion_tokens"] - 1
                rounds += reply["metrics"]["speculative_decoding"]["num_spec_steps"]
            print(f"{form['type']}: {tokens / rounds:.2f} tokens a round")


if __name__ == "__main__":
    main()
