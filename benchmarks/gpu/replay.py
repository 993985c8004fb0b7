"""Random weights agree on nothing. So both models run in full, and their choices are then replaced by recorded ones.

pattern.json holds, for each greedy token of SmolLM2-1.7B on 16 prompts, its rank among the 135M draft's
guesses and the draft's margin there. `python -m benchmarks.gpu.replay SCORES` writes it from studies.py's scores.
"""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from saguaro.config import Settings
from saguaro.drafters.model import ModelDrafter
from saguaro.launch.capacity import make_pool
from saguaro.launch.drafting import branch_tokens
from saguaro.launch.models import draft_model, open_draft
from saguaro.machine.placement import Place
from saguaro.sampling.coupling import Guess, Site
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.sampling.state import SamplerState

PATTERN = Path(__file__).with_name("pattern.json")
SETTINGS_VARIABLE = "REPLAY_SETTINGS"  # how the drafter, in whichever process, finds its model
CANDIDATES = 19
_TOKEN = 40  # the target's, at every position


class Replay(SharedNoise):
    def __init__(self) -> None:
        pattern = json.loads(PATTERN.read_text())
        self._pattern = list(zip(pattern["ranks"], pattern["margins"], strict=True))

    def guess(self, backend: Any, logits: Any, sites: Sequence[Site], candidates: int) -> list[Guess | None]:
        super().guess(backend, logits, sites, candidates)
        return [self._recorded(site.state) for site in sites]

    def decide(self, backend: Any, logits: Any, states: Sequence[SamplerState], drafted: Any) -> list[int]:
        return [_TOKEN for _ in super().decide(backend, logits, states, drafted)]

    def _recorded(self, state: SamplerState) -> Guess:
        rank, margin = self._pattern[(state.rules.key + state.position) % len(self._pattern)]
        tokens = [_TOKEN if place == rank else place for place in range(CANDIDATES)]
        return Guess(tokens[0], tokens, [0.0, *(-margin - 0.4 * place for place in range(CANDIDATES - 1))])


class ReplayDrafter(ModelDrafter):
    def __init__(self) -> None:
        settings = msgspec.json.decode(os.environ[SETTINGS_VARIABLE], type=Settings)
        place = Place(str(settings.draft_device), 1)
        model = draft_model(settings, open_draft(settings, str(settings.draft)), place.device)
        runner = model.runner(place, make_pool((settings.kv_cache_tokens or 0) + branch_tokens(settings), None))
        super().__init__(runner, Replay(), runner.vocab, CANDIDATES)


if __name__ == "__main__":
    from benchmarks.recording import read_scored

    recorded = read_scored(Path(sys.argv[1]))
    places = [place for one in recorded for place in zip(one.text.output, one.tokens, one.logits, strict=True)]
    ranks = [[*guesses, token].index(token) for token, guesses, _ in places]
    margins = [round(logits[0] - logits[1], 1) for _, _, logits in places]
    PATTERN.write_text(json.dumps({"ranks": ranks, "margins": margins}, separators=(",", ":")) + "\n")
