"""The real engine over stand-in models, with the speculator stepped by hand at random."""

import random
import zlib
from collections import deque
from functools import cache

import msgspec
import numpy as np

from saguaro.config import Settings
from saguaro.drafters.model import ModelDrafter
from saguaro.engine.driver import Driver
from saguaro.engine.input_processor import InputProcessor
from saguaro.engine.loop import Engine
from saguaro.engine.scheduler import Scheduler
from saguaro.engine.verifier import Verifier
from saguaro.kv.batch import POSITION, SAVE, SETTLED, SLOT, STATE, TOKEN
from saguaro.kv.hybrid import pool_of
from saguaro.launch.drafting import NUM_CANDIDATES, ahead_of
from saguaro.ops.backend import Outputs
from saguaro.ops.cpu import CpuBackend
from saguaro.policy.policy import Policy
from saguaro.runtime.runner import Runner
from saguaro.sampling.shared_noise import SharedNoise
from saguaro.speculation.config import DraftParams, TreeConfig
from saguaro.speculation.inline import InlineSpeculator
from saguaro.speculation.proposer import Proposer
from saguaro.text.tokenizer import Tokenizer
from saguaro.transport import worker
from saguaro.transport.channel import ChannelClosed
from saguaro.transport.messages import FromSpeculator, Ready, ToSpeculator
from saguaro.transport.remote import RemoteSpeculator
from tests import tiny

TOKENIZER = Tokenizer(tiny.byte_tokenizer())


@cache
def logits_after(history, vocab, blur=0.0):
    """A model in which every token of the history matters. A draft is the target, blurred."""
    rng = np.random.default_rng(zlib.crc32(bytes(history)))
    return (1.2 * rng.normal(size=vocab) + blur * rng.normal(size=vocab)).astype(np.float32)


class TableRunner(Runner):
    """Keeps each token in its KV slot and reads the history back, so any mistake with pages changes the logits."""

    max_positions = 10_000

    def __init__(self, pool, vocab, blur=0.0):
        self.pool, self.vocab, self.blur = pool, vocab, blur
        self.backend = CpuBackend()
        self.slots = np.full(pool.pages * pool.page_size, 255, np.uint8)
        self.passes = []

    def compute(self, batch):
        self.passes.append(len(batch.rows))
        self.slots[batch.rows[:, SLOT]] = batch.rows[:, TOKEN]
        rows = [
            logits_after(self.slots[batch.visible_slots(r)].tobytes(), self.vocab, self.blur) for r in batch.outputs
        ]
        return Outputs(np.array(rows, np.float32).reshape(-1, self.vocab))

    def apply(self, changes):
        for source, destination in changes.moves:
            self.slots[destination] = self.slots[source]


class HybridRunner(TableRunner):
    """Also keeps the tokens as a window and a recurrent state would, and checks that each row finds its own there."""

    def __init__(self, pool, vocab, blur):
        super().__init__(pool, vocab, blur)
        self.recent = np.full(pool.recent_slots, 254, np.uint8)
        self.states = [b"?"] * pool.state_count

    def compute(self, batch):
        outputs, hybrid = super().compute(batch), self.pool.hybrid
        columns = batch.recent.rows[:, [TOKEN, POSITION, SLOT, STATE, SETTLED, SAVE]].tolist()
        for row, (token, position, slot, state, settled, save) in enumerate(columns):
            history, seen = self.slots[batch.visible_slots(row)].tobytes(), batch.recent.visible_slots(row)
            if hybrid.window or position >= settled:
                self.recent[slot] = token
            if hybrid.window:
                assert self.recent[seen[-hybrid.window :]].tobytes() == history[-hybrid.window :]
            if hybrid.is_recurrent:
                self.states[state] = (self.states[state] if position else b"") + bytes([token] * (position < settled))
                assert self.states[state] + self.recent[seen[settled:]].tobytes() == history
                if save >= 0:
                    self.states[save] = self.states[state]
        return outputs

    def apply(self, changes):
        super().apply(changes)
        for state, saved in changes.restores.items():
            self.states[state] = self.states[saved]
        for fold in changes.folds:
            assert len(self.states[fold.state]) == fold.position
            self.states[fold.state] += self.recent[fold.slots].tobytes()
        # Last, since here the window and the log are one array.
        for source, destination in changes.recent_moves:
            self.recent[destination] = self.recent[source]


class Loopback:
    """A channel whose far end is the real worker. It gets a random number of steps before each message."""

    def __init__(self, speculator, rng):
        self.speculator, self.rng = speculator, rng
        self.inbox = deque([Ready([], speculator.search_space, speculator.proposer.primary.aux_layers)])
        self.replies = []
        self.paused = self.dead = False

    def send(self, message):
        if not (self.paused or self.dead):
            for _ in range(self.rng.randrange(5)):
                self.speculator.work()
            worker.handle(self.speculator, _Far(self), _carried(message, ToSpeculator), lambda: True)

    def receive(self, timeout_s):
        if self.dead:
            raise ChannelClosed("killed")
        return self.inbox.popleft() if self.inbox else None

    def close(self):
        self.dead = True


class _Far:
    def __init__(self, near):
        self.near = near

    def send(self, message):
        if self.near.replies and self.near.rng.random() < 0.3:  # a stale reply comes first
            self.near.inbox.append(self.near.rng.choice(self.near.replies))
        self.near.replies = [*self.near.replies[-3:], message]
        self.near.inbox.append(_carried(message, FromSpeculator))


def _carried(message, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=kind)


class FicklePolicy(Policy):
    """Prices rows and steps at random, and now and then stops drafting for some sequences."""

    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def draft_params(self):
        rng = self.rng
        verify_s, draft_s = {1: 100, 101: 100 + 50 * rng.random() ** 2}, {1: 0.5 * rng.random()}
        budget, backup = rng.randint(1, 2), rng.choice(["draft", "ngram"])
        return DraftParams(verify_s, draft_s, tokens_per_s=1.0, budget=budget, backup=backup)

    def speculating(self, running):
        return [sequence for sequence in super().speculating(running) if self.rng.random() > 0.05]


class Rig:
    def __init__(
        self,
        vocab=6,
        blur=0.7,
        coupling=None,
        planner="probability",
        backup="draft",
        lookahead=3,
        budget=4,
        pages=4000,
        draft_pages=4000,
        rows=256,
        sequences=64,
        drafter=ModelDrafter,
        adaptive=False,
        nodes=None,
        in_turns=False,
        policy=None,
        hybrid=None,
        runners=None,
        affordable=1.0,
    ):
        """`runners` has a real target, and a function that makes a real draft."""
        coupling, rng = coupling or SharedNoise(), random.Random(0)

        def stand_in(pages, blur=0.0):
            pool = pool_of(pages, 4, 8, hybrid, lambda: affordable)
            return (HybridRunner if hybrid else TableRunner)(pool, vocab, blur)

        self.target, make_draft = runners or (stand_in(pages), lambda: stand_in(draft_pages, blur))
        self.now_s = 0.0
        settings = Settings("rig", fan_out=planner, backup=backup, cache_budget=None if adaptive else budget)
        self.link = None

        def new_drafter():
            self.draft = make_draft()
            return drafter(self.draft, coupling, vocab, rows)

        def connect():
            self.link = Loopback(ahead_of(new_drafter(), settings, vocab, rows), rng)
            return self.link

        if in_turns:
            speculator = InlineSpeculator(Proposer(new_drafter(), NUM_CANDIDATES), rows)
        else:
            speculator = RemoteSpeculator(connect, lambda: self.now_s)
            speculator.wait_until_ready()
        policy = policy or (FicklePolicy(rng) if adaptive else None)
        self.engine = Engine(
            Scheduler(self.target.pool, sequences, rows), Verifier(self.target, coupling), speculator, policy
        )
        fixed = not adaptive
        tree_config = TreeConfig.tree(nodes, lookahead, fixed, fixed) if nodes else TreeConfig.chain(lookahead, fixed)
        self.input_processor = InputProcessor(
            TOKENIZER, self.target.pool, vocab, frozenset(), min(pages * 4, 4000), tree_config
        )
        self.rounds = []
        self.engine.observers.append(self)

    def observe(self, round):
        self.rounds.append(round)
        self.now_s += 0.05

    def add(self, prompt, params):
        request = self.input_processor.request(prompt, params)
        for sequence in request.sequences:
            self.engine.add(sequence)
        return request

    def generate(self, prompts, params):
        requests = self.input_processor.requests(
            prompts, params if isinstance(params, list) else [params] * len(prompts)
        )
        list(Driver(self.engine).finished(requests))
        return [request.result() for request in requests]

    def assert_all_free(self):
        is_cut_off = self.link and (self.link.dead or self.link.paused)
        for pool in (self.target.pool, *([] if is_cut_off else [self.draft.pool])):
            assert pool.free_pages == pool.pages
            if pool.hybrid:
                assert (pool.free_state_slots, pool.states.free_pages) == (pool.hybrid.state_slots, pool.states.pages)
                assert sum(map(pool.has_recent, range(pool.pages))) <= pool.hybrid.kept_pages(pool.page_size)


def solo(prompt, params, vocab=6):
    """The text that the seed stands for, with no draft, batch or cache."""
    return tiny.ids(Rig(vocab, lookahead=0, pages=1000, draft_pages=1).generate([prompt], params))[0]
