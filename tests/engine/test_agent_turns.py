"""An agent's long prompt stays in the target's cache and the draft's, while other requests come between its turns."""

import functools
import random
import time

import pytest
import transformers

from saguaro import LLM, SamplingParams
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from tests import tiny
from tests.families.cases import FULL, LINEAR, SLIDING, delta_net

POSITIONS = 16_384
# One head keeps attention over 15,000 tokens cheap.
SMALL = {"max_position_embeddings": POSITIONS, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16}
KINDS = {
    "dense": ("llama", {"num_hidden_layers": 1}),
    "windowed": ("gemma3_text", {"layer_types": [SLIDING, FULL], "sliding_window": 512, "query_pre_attn_scalar": 16}),
    "delta net": ("qwen3_5_text", delta_net(2, 2, 16, 16, layer_types=[LINEAR, FULL])),
}

TEXT = random.Random(0).choices(range(250), k=20_000)
FIRST, TOOL_RESULT, SIDE = TEXT[:15_000], TEXT[15_000:15_200], TEXT[16_000:]
SHORT = SamplingParams(seed=1, max_tokens=16, ignore_eos=True)
# In ssd the draft reads at least 32 tokens a round, so within this reply it has read the prompt on any machine.
LONG = SamplingParams(seed=1, max_tokens=500, ignore_eos=True)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def folder(kind):
        family, changes = KINDS[kind]
        return tiny.save(tiny.random_model(family, **SMALL | changes), tmp_path_factory.mktemp("agent"))

    return folder


@functools.cache
def uncached(folder, *prompt):
    with LLM(folder, enable_prefix_caching=False) as llm:
        return tiny.ids(llm.generate([list(prompt)], SHORT))


def second_prompt(llm, params):
    """Runs a first turn and a side request. History lacks the generation prompt's end and the reply's reasoning."""
    [reply] = tiny.ids(llm.generate([FIRST], params))
    llm.generate([SIDE], SHORT)
    return FIRST[:-4] + reply[-10:] + TOOL_RESULT


class DraftReads:
    """Counts the prompt tokens that the draft reads from now on."""

    def __init__(self):
        self.tokens = 0
        self.since_s = time.perf_counter()

    def observe(self, round):
        # The draft works on a request until it hears of its end. The next request's first round reports those steps.
        steps = [step for step in round.draft_steps if step.start_s >= self.since_s]
        self.tokens += sum(step.rows for step in steps if step.kind == "prefill")


@pytest.mark.parametrize("mode", ["sd", "ssd"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_second_turn_after_a_side_request(folder_of, kind, mode):
    folder = folder_of(kind)
    with LLM(folder, folder, mode=mode, lookahead=2, backup="draft", draft_quantization="none") as llm:
        prompt = second_prompt(llm, LONG)
        tiny.engine_of(llm).observers.append(reads := DraftReads())
        [result] = llm.generate([prompt], SHORT)
    assert result.num_cached_tokens >= 0.95 * len(FIRST)
    assert tiny.ids([result]) == uncached(folder, *prompt)
    # A draft that started over would still be reading when the reply ends.
    assert 0 < reads.tokens <= 0.05 * len(FIRST) and result.stats.accepted_tokens


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_conversation_shares_the_system_prompt(folder_of, kind):
    """Each has messages of another length after the same start. The first is 15,000 tokens long."""
    with LLM(folder_of(kind), max_num_seqs=1) as llm:
        llm.generate([FIRST], SHORT)
        llm.generate([SIDE], SHORT)
        for shared, least in ((14_960, 14_900), (14_600, 14_400), (13_500, 12_900)):
            [result] = llm.generate([prompt := FIRST[:shared] + TOOL_RESULT], SHORT)
            assert result.num_cached_tokens >= least
    assert tiny.ids([result]) == uncached(folder_of(kind), *prompt)


@pytest.mark.parametrize("kind", KINDS)
def test_a_machine_with_no_memory_to_spare_evicts_and_gives_the_same_tokens(folder_of, kind, monkeypatch):
    folder, prompt = folder_of(kind), FIRST[:1000]
    with LLM(folder) as llm:
        # The system counts a mapped file's memory as free.
        weight_bytes = Precision().weight_bytes(open_model(folder))
        monkeypatch.setattr("saguaro.launch.capacity.available_memory_bytes", lambda: weight_bytes)
        first, _, again = (llm.generate([own], SHORT)[0] for own in (prompt, SIDE, prompt))
    assert again.num_cached_tokens == 0 and tiny.ids([again]) == tiny.ids([first])


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_with_the_kv_of_smollm3(tmp_path):
    """It fills 1.4 GB of pages."""
    kv = {"num_hidden_layers": 36, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128}
    rest = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": tiny.VOCAB, "max_position_embeddings": POSITIONS}
    tokens = {"pad_token_id": None, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
    transformers.SmolLM3Config(**kv, **rest, **tokens, dtype="bfloat16").save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    with LLM(tmp_path, load_format="dummy") as llm:
        [result] = llm.generate([second_prompt(llm, SHORT)], SHORT)
    assert result.num_cached_tokens >= 0.95 * len(FIRST)
