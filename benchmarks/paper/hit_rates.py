"""Hit rates and tokens a round on real models, for each coupling, shape, planner and budget.

With the draft as backup, a planner changes neither text nor proposals. So one run asks every planner,
at every budget, what it would have cached, and notes whether that came true.
Saguaro sampling is the exception, since it reshapes q by the planner's fan-out: it is run for one planner.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.paper.formulas import ssd_speedup
from benchmarks.paper.recording import Pair, Text
from benchmarks.paper.stand_in import DRAFT_STEP, VERIFY
from saguaro.arrays import Ints
from saguaro.drafters.model import ModelDrafter
from saguaro.launch.drafting import PLANNERS, make_planner
from saguaro.machine.device import Cpu
from saguaro.runtime.runner import Runner
from saguaro.sampling.coupling import Coupling
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.ahead import AheadSpeculator
from saguaro.speculation.config import DraftParams, SearchSpace, TreeConfig
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.messages import DraftRequest, Open
from saguaro.speculation.planners.planner import PredictedOutcomes
from saguaro.speculation.proposal import Proposal
from saguaro.speculation.proposer import Proposer
from saguaro.speculation.trees import DraftSequence, DraftTrees

LOOKAHEAD, BUDGET = 5, 18
BUDGETS = (6, 12, 18, 24, 36, 48)
CHAIN = TreeConfig.chain(LOOKAHEAD)


class Witness:
    """A planner that caches nothing itself."""

    sees_trees = True

    def __init__(self, vocab: int) -> None:
        self._planners = {(name, budget): make_planner(name, vocab) for name in PLANNERS for budget in BUDGETS}
        self._cached: defaultdict[DraftSequence, set[tuple[Any, ...]]] = defaultdict(set)
        self._hits: defaultdict[tuple[str, int], list[bool]] = defaultdict(list)
        self._tokens: list[int] = []

    def plan(self, trees: DraftTrees, proposed: Ints, budget: int) -> PredictedOutcomes:
        for key, planner in self._planners.items():
            nodes, tokens, _ = planner.plan(trees, proposed, key[1])
            for node, token in zip(nodes.tolist(), tokens.tolist(), strict=True):
                self._cached[trees.sequences[trees.nodes.seq_index[node]]].add((key, *trees.path(node), token))
        return PredictedOutcomes(proposed[:0], proposed[:0], np.empty(0))

    def observe(self, sequence: DraftSequence, verified: list[int]) -> None:
        cached = self._cached.pop(sequence, set())
        # The first round of a text has no proposal, and the last few have no room for a whole one.
        is_whole = len(sequence.proposal.tokens) == sequence.tree_config.nodes
        self._tokens += [len(verified)] * is_whole
        for key, planner in self._planners.items():
            planner.observe(sequence, verified)
            self._hits[key] += [(key, *verified) in cached] * is_whole

    def fan_outs(self, lookahead: int, budget: int) -> Sequence[int]:
        return self._planners["geometric", BUDGET].fan_outs(lookahead, BUDGET)

    def points(self) -> list[dict[str, Any]]:
        """`predicted` is by Theorem 7, at the stand-ins' latencies with free rows."""
        tokens, draft_time = fmean(self._tokens), LOOKAHEAD * DRAFT_STEP(0) / VERIFY(0)
        points = []
        for (planner, budget), hits in self._hits.items():
            speed = ssd_speedup(fmean(hits), tokens, tokens, draft_time, draft_time) / VERIFY(0)
            figures = {"hit_rate": fmean(hits), "tokens_per_round": tokens, "predicted": speed}
            points.append({"planner": planner, "budget": budget, **figures})
        return points


class Unhurried(InlineSpeculator):
    """Plans every round, and drafts only the branch that comes true."""

    def __init__(self, draft: Runner, coupling: Coupling) -> None:
        super().__init__(
            Proposer(ModelDrafter(draft, coupling, draft.vocab, Cpu.max_rows), max(BUDGETS) + 1), Cpu.max_rows
        )
        self.witness = Witness(draft.vocab)
        self.search_space = SearchSpace("ssd", budget=BUDGET, backups=("draft",))
        self._ahead = AheadSpeculator(self.proposer, self.witness, None, self.search_space, Cpu.max_rows)

    def propose(self, requests: Sequence[DraftRequest], params: DraftParams, other_rows: int = 0) -> list[Proposal]:
        while self._ahead.catch_up():
            pass
        self._ahead.plan()
        proposals: list[Proposal] = []
        self._ahead.run_round(requests, params, other_rows, proposals.extend, is_interrupted=lambda: True)
        return proposals


def draft_along(draft: Runner, texts: list[Text], tree_config: TreeConfig) -> list[dict[str, Any]]:
    """Under shared noise the target accepts just what agrees with its text, so only the draft has to run."""
    speculator = Unhurried(draft, SharedNoise())
    for index, text in enumerate(texts):
        speculator.open(Open(index, text.prompt, [], text.sampling_params, tree_config))
    spans = dict.fromkeys(range(len(texts)), (0, 1))  # of the output: what the last round verified
    while spans:
        requests = []
        for index, (start, end) in spans.items():
            fits = len(texts[index].output) - end > tree_config.depth
            requests.append(
                DraftRequest(index, texts[index].output[start:end], tree_config.nodes * fits, tree_config.depth)
            )
        for request, proposal in zip(requests, speculator.propose(requests, DraftParams()), strict=True):
            start = spans.pop(request.sequence)[1]
            if request.token_budget:
                spans[request.sequence] = (
                    start,
                    start + len(proposal.path_of(texts[request.sequence].output[start:])) + 1,
                )
            else:
                speculator.close(request.sequence)
    return speculator.witness.points()


def decode_with(pair: Pair, prompts: Any, tokens: int, temperature: float, coupling: Coupling) -> list[dict[str, Any]]:
    """For rejection, whose text depends on the proposals."""
    speculator = Unhurried(pair.draft, coupling)
    pair.generate(prompts, tokens, temperature, speculator, coupling)
    return speculator.witness.points()
