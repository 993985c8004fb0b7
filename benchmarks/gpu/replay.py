"""Random weights agree on nothing. So both models run in full, and their choices are then replaced by recorded ones.

pattern.json holds, for each greedy token of SmolLM2-1.7B on 16 prompts, its rank among the 135M draft's
guesses and the draft's margin there. `python -m benchmarks.gpu.replay SCORES` writes it from studies.py's scores.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from saguaro.arrays import Ints
from saguaro.config import Settings
from saguaro.drafters.model import ModelDrafter
from saguaro.drafters.rollout.drafter import RolloutDrafter
from saguaro.launch.capacity import MAX_DRAFT_PASS_ROWS, make_pool
from saguaro.launch.drafting import branch_tokens, num_candidates_of
from saguaro.launch.models import draft_model, open_draft
from saguaro.machine.device import device_of
from saguaro.machine.placement import Placement
from saguaro.ops import transfers
from saguaro.ops.backend import Logits, Ranking
from saguaro.ops.noise import derive_each
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Candidates, Proposing
from saguaro.sampling.metadata import SamplingMetadata
from saguaro.sampling.shared_noise import SharedNoise

PATTERN = Path(__file__).with_name("pattern.json")
SETTINGS_VARIABLE = "REPLAY_SETTINGS"  # how the drafter, in whichever process, finds its model
PLACE_VARIABLE = "REPLAY_PLACE"  # and its device or cores


class Replay(SharedNoise):
    """The target's token is a hash of the seed and the position, so that n-grams cannot foretell it."""

    def __init__(self, vocab: int) -> None:
        self._vocab = vocab
        pattern = json.loads(PATTERN.read_text())
        self._ranks = np.array(pattern["ranks"])
        self._margins = np.array(pattern["margins"], np.float32)

    def ranking(self, metadata: SamplingMetadata, num_candidates: int) -> Ranking:
        """It depends only on each row's sequence and depth, which the host knows without waiting for the device."""
        starts = np.array(
            [(sampler.sampling_params.key + sampler.position) % len(self._ranks) for sampler in metadata.samplers]
        )
        places = (starts[metadata.seq_indices] + metadata.depths) % len(self._ranks)
        ranks = np.arange(num_candidates)
        # The right token has its recorded rank, and the ids around it are the wrong guesses.
        tokens = (self._right_tokens(metadata)[:, None] + ranks - self._ranks[places, None]) % self._vocab
        scores = (ranks > 0) * (-self._margins[places, None] - 0.4 * (ranks - 1))
        return Ranking(tokens, scores.astype(np.float32))

    def draft(
        self, backend: Any, logits: Any, metadata: SamplingMetadata, num_candidates: int, proposing: Proposing | None
    ) -> Candidates:
        candidates = super().draft(backend, logits, metadata, num_candidates, proposing)
        candidates.tokens[:], candidates.scores[:] = self.ranking(metadata, num_candidates)
        return candidates

    def decide(self, backend: Any, logits: Any, metadata: SamplingMetadata, drafted: Any) -> list[int]:
        super().decide(backend, logits, metadata, drafted)  # for the time that it takes
        tokens: list[int] = self._right_tokens(metadata).tolist()
        return tokens

    def _right_tokens(self, metadata: SamplingMetadata) -> Ints:
        keys = np.array([sampler.sampling_params.key for sampler in metadata.samplers], np.uint64)
        positions = np.array([sampler.position for sampler in metadata.samplers])
        hashes = derive_each(keys[metadata.seq_indices], positions[metadata.seq_indices] + metadata.depths)
        return (hashes % np.uint64(self._vocab)).astype(np.int64)


def _draft_runner() -> tuple[Settings, Runner]:
    settings = msgspec.json.decode(os.environ[SETTINGS_VARIABLE], type=Settings)
    place = msgspec.json.decode(os.environ[PLACE_VARIABLE], type=Placement)
    model = draft_model(settings, open_draft(settings, str(settings.draft)), place.device)
    return settings, model.runner(place, make_pool((settings.kv_cache_tokens or 0) + branch_tokens(settings), None))


class ReplayDrafter(ModelDrafter[Runner]):
    """For the CPU back end, which drafts step by step."""

    def __init__(self) -> None:
        _, runner = _draft_runner()
        super().__init__(runner, Replay(runner.vocab), runner.vocab, MAX_DRAFT_PASS_ROWS)


class RolloutReplayDrafter(RolloutDrafter):
    """For the Triton back end. The recorded ranking goes to the device, where the next step's nodes are chosen."""

    def __init__(self) -> None:
        settings, runner = _draft_runner()
        super().__init__(runner, runner.vocab, MAX_DRAFT_PASS_ROWS, num_candidates_of(settings))
        self._coupling = self._replay = Replay(runner.vocab)

    def _rank(self, logits: Logits, metadata: SamplingMetadata) -> Tensor:
        super()._rank(logits, metadata)  # for the time that it takes
        ranking = self._replay.ranking(metadata, self._num_candidates)
        pairs = np.stack([ranking.scores, ranking.tokens], 2)
        # The first pair is the choice, which is the best of the ranking that follows it.
        with self._backend.working():
            return transfers.upload(np.concatenate([pairs[:, :1], pairs], 1), self._backend.device)


def drafter_for(settings: Settings, place: Placement) -> str:
    """Its name as a plug-in."""
    kind = RolloutReplayDrafter if device_of(place.device).backend_kind(settings.backend).rolls_out else ReplayDrafter
    return f"{__name__}:{kind.__name__}"


if __name__ == "__main__":
    from benchmarks.paper.recording import read_scored

    recorded = read_scored(Path(sys.argv[1]))
    places = [place for one in recorded for place in zip(one.text.output, one.tokens, one.logits, strict=True)]
    ranks = [[*candidates, token].index(token) for token, candidates, _ in places]
    margins = [round(logits[0] - logits[1], 1) for _, _, logits in places]
    PATTERN.write_text(json.dumps({"ranks": ranks, "margins": margins}, separators=(",", ":")) + "\n")
