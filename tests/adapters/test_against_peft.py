"""An adapter gives peft's log-probabilities, however it is given."""

import shutil

import pytest

from saguaro import LLM, SaguaroError
from tests import tiny
from tests.adapters.writing import adapted, as_gguf, configure
from tests.families.cases import model_of
from tests.logprobs import SCORED, assert_as_oracle
from tests.models.test_gguf import write

PROMPT = list(range(5, 45))


def check(whole, model, **options):
    with LLM(model, mode="ar", **options) as llm:
        assert_as_oracle(llm.generate(PROMPT, SCORED)[0], lambda ids: whole(ids, use_cache=False).logits[0])


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
        {"target_modules": ["k_proj", "embed_tokens", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm", "up_proj"]},
    ],
    ids=["scales", "tables", "modules to save"],
)
def test_as_the_model(oracle, target, options, tmp_path):
    check(adapted(oracle, tmp_path, base=target, **options), tmp_path)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("gemma3", {"target_modules": ["v_proj", "embed_tokens"], "modules_to_save": ["post_feedforward_layernorm"]}),
        ("gemma4 small", {}),
        ("qwen3.5", {}),
        ("lfm2", {}),
        ("qwen3 moe", {"target_modules": ["q_proj", "o_proj"]}),
        ("granite, biased", {"modules_to_save": ["lm_head"]}),
    ],
)
def test_beside_the_base_of_each_kind(case, options, tmp_path):
    base = tiny.save(model_of(case), tmp_path / "base")
    check(adapted(model_of(case), tmp_path / "adapter", **options), base, lora=tmp_path / "adapter")


def test_in_the_bases_folder_in_gguf_on_two_ranks_and_with_torch(oracle, target, tmp_path):
    both = shutil.copytree(target, tmp_path / "both")
    whole = adapted(oracle, both, target_modules=["q_proj", "k_proj", "o_proj", "down_proj", "embed_tokens"])
    check(whole, both)
    check(whole, both, backend="torch")
    check(whole, both, tensor_parallel_size=2)
    file = as_gguf(both, oracle.config, tmp_path / "adapter.gguf")
    check(whole, target, lora=file)
    check(whole, write(oracle, tmp_path / "base.gguf"), lora=file)
    with pytest.raises(SaguaroError, match="name its base"):
        LLM(file)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "use_dora = True"),
        ({"bias": "all"}, "bias = 'all'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"target_parameters": ["experts"]}, "target_parameters"),
        ({"lora_alpha": "many"}, "bad setting"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "./gone"}, "its base cannot be opened"),
    ],
)
def test_what_is_not_built_is_refused_by_name(oracle, target, changes, words, tmp_path):
    adapted(oracle, tmp_path, base=target)
    configure(tmp_path, **changes)
    with pytest.raises(SaguaroError, match=words):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("changes", "words"), [({"intermediate_size": 80}, "another base"), ({"num_hidden_layers": 3}, "the base lacks")]
)
def test_an_adapter_for_another_base(target, changes, words, tmp_path):
    adapted(tiny.random_model(**changes), tmp_path)
    with pytest.raises(SaguaroError, match=words):
        LLM(target, lora=tmp_path)


@pytest.mark.real
def test_a_base_of_the_same_shape_is_told_by_its_name(oracle, tmp_path):
    adapted(oracle, tmp_path, base="HuggingFaceTB/SmolLM2-135M")
    with pytest.raises(SaguaroError, match="another base, HuggingFaceTB/SmolLM2-135M, and not"):
        LLM("HuggingFaceTB/SmolLM2-135M-Instruct", lora=tmp_path)
