"""The target's text on some prompts, with the draft's scores along it. Recorded once, and then replayed."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.config import Settings
from saguaro.engine.driver import Driver
from saguaro.engine.input_processor import InputProcessor
from saguaro.engine.loop import Engine
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.verifier import Verifier
from saguaro.kv.batch import Span
from saguaro.launch.capacity import make_pool
from saguaro.machine import placement
from saguaro.machine.device import Cpu
from saguaro.machine.hardware import Hardware
from saguaro.ops.backend import Draws
from saguaro.prompt_files.rows import Prompt
from saguaro.request import SamplingParams
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import ResolvedSamplingParams, Stream
from saguaro.speculation.config import TreeConfig
from saguaro.speculation.speculator import NoSpeculator, Speculator
from saguaro.text.tokenizer import Tokenizer

POOL_TOKENS = 32768


class Text(msgspec.Struct):
    prompt: list[int]
    output: list[int]
    sampling_params: ResolvedSamplingParams


class Scored(msgspec.Struct):
    """A text, with the draft's top tokens and their scores before each output token. Scores include the noise."""

    text: Text
    tokens: list[list[int]]
    logits: list[list[float]]


def read_scored(path: Path) -> list[Scored]:
    return msgspec.json.decode(path.read_bytes(), type=list[Scored])


def made_up(seed: int, tokens: int, ranks: int = 20) -> Scored:
    """Needs no model. The draft's first guess is right seven times in ten, and otherwise its second is."""
    rng = np.random.default_rng(seed)
    guesses = [rng.permutation(1000)[:ranks].tolist() for _ in range(tokens)]
    output = [row[int(rng.random() > 0.7)] for row in guesses]
    text = Text([1, 2, 3], output, ResolvedSamplingParams(temperature=0.0, key=0))
    return Scored(text, guesses, [[-1.5 * rank for rank in range(ranks)]] * tokens)


@dataclass
class Pair:
    """Both models, loaded once. Their prefix caches last from run to run, so each prompt is read once."""

    target: Runner
    draft: Runner
    input_processor: InputProcessor

    @staticmethod
    def load(target: str, draft: str, tree_config: TreeConfig) -> "Pair":
        place = placement.taking_turns(Settings(target), Hardware.detect(), placement.ON_CPU).target
        backend, checkpoint = placement.make_backend(place, "auto"), open_model(target)
        big, small = (
            Runner(load_decoder(source, backend, precision), backend, make_pool(POOL_TOKENS, POOL_TOKENS // 2))
            for source, precision in ((checkpoint, Precision()), (open_model(draft), Precision(quantization="int8")))
        )
        tokenizer = Tokenizer.load(checkpoint.location)
        return Pair(big, small, InputProcessor(tokenizer, big.pool, big.vocab, checkpoint.eos_ids, 2048, tree_config))

    def generate(
        self,
        prompts: list[Prompt],
        tokens: int,
        temperature: float,
        speculator: Speculator | None = None,
        coupling: Coupling | None = None,
    ) -> list[Text]:
        scheduler = Scheduler(self.target.pool, len(prompts), Cpu.max_rows)
        engine = Engine(scheduler, Verifier(self.target, coupling or SharedNoise()), speculator or NoSpeculator())
        params = [
            SamplingParams(temperature=temperature, seed=seed, max_tokens=tokens, min_tokens=tokens)
            for seed in range(len(prompts))
        ]
        requests = self.input_processor.requests(
            [self.input_processor.as_user_turn(prompt) for prompt in prompts], params
        )
        list(Driver(engine).finished(requests))
        return [
            Text(one.prompt, one.output, one.sampler.sampling_params)
            for request in requests
            for one in request.sequences
        ]

    def score(self, text: Text, count: int) -> Scored:
        tokens, pool = text.prompt + text.output[:-1], self.draft.pool
        pages = [pool.allocate() for _ in range(pool.pages_for(len(tokens)))]
        logits = self.draft.forward([Span(tokens, 0, pages, len(text.output))])
        pool.release(pages)
        logits[:, list(text.sampling_params.end_ids)] = -1e9  # as min_tokens does
        keys = [text.sampling_params.key_at(len(text.prompt) + place, Stream.TARGET) for place in range(len(logits))]
        temperatures = np.full(len(keys), text.sampling_params.temperature, np.float64)
        draws = Draws.greedy(len(keys))._replace(temperatures=temperatures, keys=np.array(keys, np.uint64))
        ranking = self.draft.backend.draw(logits, draws, count)
        return Scored(text, ranking.tokens.tolist(), ranking.scores.tolist())
