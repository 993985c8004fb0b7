"""Files as Ollama's library has them give the logits and tokens of the same weights as llama.cpp writes them."""

import re
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from saguaro import LLM, SaguaroError, SamplingParams
from saguaro.checkpoints.gguf.header import read_header
from saguaro.checkpoints.heads.opening import has_mtp_head, open_mtp
from saguaro.checkpoints.sources import open_model
from saguaro.text.tokenizer import Tokenizer
from tests import tiny
from tests.families.cases import CASES, USUAL, model_of
from tests.families.test_logits import TOKENS
from tests.gguf_writer import ARCHITECTURES, tensors_of, tokenizer_settings, write
from tests.heads.oracles import Mtp

OTHER_MEDIA = {name: torch.ones(8) for name in ("v.blk.0.attn_q.weight", "a.blk.0.ln1.weight", "mm.norm.weight")}
MEDIA_KEYS = {"vision.block_count": 1, "audio.block_count": 1, "mm.tokens_per_image": 256, "image_token_id": 5}
QWEN3_5 = {"attention.head_count_kv": [0, 0, 0, 2], "full_attention_interval": None, "ssm.v_head_reordered": True}
QWEN3_5 |= {"mrope_sections": [2, 1, 1], "rope.mrope_section": [2, 1, 1], "rope.mrope_interleaved": True}
# For each architecture: the keys that differ, where None is one that is absent, and changes to the tensors' names.
LAYOUTS = {
    "llama": ({"attention.head_dim": 16, "rope.dimension_count": 12}, {}),
    "gemma3": (
        dict.fromkeys(["rope.scaling.type", "rope.scaling.factor", "rope.freq_base", "rope.freq_base_swa"])
        | {"attention.layer_norm_rms_epsilon": None, "context_length": 131072, "rope.local.freq_base": 200.0}
        | {"attention.sliding_window_pattern": [True] * 5 + [False]},
        {},
    ),
    "gemma4": ({}, {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}),
    "mistral3": (
        {"rope.scaling.yarn_log_multiplier": None, "rope.scaling.mscale_all_dim": 1.0, "rope.scaling.mscale": 1.0}
        | {"attention.temperature_scale": None, "rope.scaling_beta": 0.3, "spatial_merge_size": 2}
        | {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0},
        {},
    ),
    "qwen3moe": ({"norm_top_k_prob": True}, {}),
    "qwen35": (QWEN3_5, {r"ssm_dt\.bias": "ssm_dt"}),
    "qwen35moe": (QWEN3_5 | {"feed_forward_length": 0}, {r"ssm_dt\.bias": "ssm_dt"}),
    "gpt-oss": (
        {"rope.scaling.type": None},
        {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_norm": "ffn_norm"},
    ),
    "lfm2": ({"feed_forward_length": 144}, {"token_embd_norm": "output_norm"}),
    "lfm2moe": ({}, {"token_embd_norm": "output_norm"}),
}


def family_of(case):
    return ARCHITECTURES.get(CASES[case][0], CASES[case][0])


def write_as_ollama(case, path, metadata=None, edit=lambda tensors: tensors, **options):
    family = family_of(case)
    keys, names = LAYOUTS.get(family, ({}, {}))

    def renamed(name):
        for pattern, replacement in names.items():
            name = re.sub(pattern, replacement, name)
        return name

    return write(
        model_of(case),
        path,
        metadata={f"{family}.{key}": value for key, value in (MEDIA_KEYS | keys).items()} | (metadata or {}),
        edit=lambda tensors: edit({renamed(name): tensor for name, tensor in tensors.items()} | OTHER_MEDIA),
        architecture="gptoss" if family == "gpt-oss" else None,
        **options,
    )


def logits(path):
    return tiny.all_logits(tiny.runner_for(path), TOKENS)


@pytest.mark.parametrize("case", USUAL)
def test_the_logits_of_llama_cpps_layout(case, tmp_path, caplog):
    assert torch.equal(logits(write_as_ollama(case, tmp_path / "blob")), logits(write(model_of(case), tmp_path / "m")))
    assert not caplog.messages


def test_a_mistral_without_yarn_has_zeros_for_it(tmp_path):
    model = model_of("mistral")
    own = {"type": "default", "factor": 0.0, "beta_fast": 0.0, "yarn_beta_slow": 0.0}
    metadata = {f"llama.rope.scaling.{key}": value for key, value in own.items()}
    path = write(model, tmp_path / "blob", metadata=metadata, architecture="mistral3")
    assert torch.equal(logits(path), logits(write(model, tmp_path / "m")))


def test_the_first_files_of_gpt_oss(tmp_path):
    """Gate and up rows take turns, and MXFP4 has the number 4 and neighbouring codes in a byte."""

    def interleaved(tensors):
        for gate in [name for name in tensors if "ffn_gate_exps" in name]:
            both = torch.stack([tensors.pop(gate), tensors.pop(gate.replace("gate", "up"))], 2)
            tensors[gate.replace("gate", "gate_up")] = both.flatten(1, 2)
        return tensors

    def kind(name):
        return Kind.MXFP4 if "_exps" in name else Kind.F32

    path = write_as_ollama("gpt-oss", tmp_path / "blob", edit=interleaved, kind=kind)
    data = bytearray(path.read_bytes())
    for name, entry in read_header(path).entries.items():
        if entry.type.name == "MXFP4":
            struct.pack_into("<I", data, data.index(name.encode()) + len(name) + 4 + 3 * 8, 4)
            blocks = np.frombuffer(data, np.uint8)[entry.start : entry.end].reshape(-1, 17)
            codes = np.concatenate([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], 1)
            blocks[:, 1:] = codes[:, 0::2] | codes[:, 1::2] << 4
    path.write_bytes(data)
    assert torch.equal(logits(path), logits(write(model_of("gpt-oss"), tmp_path / "m", kind)))


@pytest.mark.parametrize(("depth", "cap", "factor"), [(26, 0, 1), (34, 0, 8), (32, 30, 1)])
def test_gemma3_is_known_by_its_depth(depth, cap, factor, tmp_path):
    """The 1B has a cap that it should not, and early files of the 4B give a short context. Others keep their cap."""
    model = model_of("gemma3")
    layer = {name: tensor for name, tensor in tensors_of(model, "gemma3").items() if name.startswith("blk.0.")}
    more = {name.replace("0", str(index)): tensor for name, tensor in layer.items() for index in range(depth)}
    own = {"block_count": depth, "context_length": 8192, "final_logit_softcapping": 30.0}
    metadata = {f"gemma3.{key}": value for key, value in (own | {"attention.sliding_window_pattern": None}).items()}
    architecture = open_model(str(write_as_ollama("gemma3", tmp_path / "blob", metadata, more.__or__))).architecture
    assert (architecture.logit_cap, architecture.layers[5].mixer.rope.frequencies[0]) == (cap, 1 / factor)


def test_llama_cpps_gemma3_without_scaling_gets_none(tmp_path):
    metadata = {"gemma3.context_length": 131072, "gemma3.rope.scaling.type": None, "gemma3.rope.scaling.factor": None}
    path = write(model_of("gemma3"), tmp_path / "m", metadata=metadata)
    assert open_model(str(path)).architecture.layers[5].mixer.rope.frequencies[0] == 1


def test_the_mtp_head_as_safetensors_have_it(tmp_path):
    oracle = Mtp(tmp_path, "qwen3.5 moe", "gguf")
    stored = {one.name: torch.tensor(one.data) for one in gguf.GGUFReader(oracle.model).tensors}
    names = {f"nextn.{new}": old for old, new in Mtp.NORMS.items()} | {"nextn.eh_proj": "fc"}
    head = {}
    for name, tensor in stored.items():
        role = name.removeprefix("blk.4.").removesuffix(".weight")
        if name.startswith("blk.4.") and role.endswith("_exps"):
            head |= {f"mtp.layers.0.mlp.experts.{i}.{role[4:-5]}_proj.weight": one for i, one in enumerate(tensor)}
        elif name.startswith("blk.4."):
            head[f"mtp.{names.get(role, f'layers.0.{role}')}.weight"] = tensor - role.endswith("norm") * 1
    target = open_model(str(write_as_ollama("qwen3.5 moe", tmp_path / "blob", edit=head.__or__)))
    assert has_mtp_head(target)
    ours, theirs = open_mtp(target), open_mtp(open_model(oracle.model))
    for name, needed in theirs.architecture.tensors.items():
        for expert in range(needed.experts or 1) if name.layer is not None or "nextn" in name.role else ():
            torch.testing.assert_close(ours.tensor(name, expert=expert), theirs.tensor(name, expert=expert))


def tokenizer_of(case, path, **own):
    metadata = {"tokenizer.chat_template": None} | {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return Tokenizer.load(open_model(str(write_as_ollama(case, path, metadata))).tokenizer_source)


def pieces(tokenizer, text):
    return tokenizer.wrapped.convert_ids_to_tokens(tokenizer.encode(text))


def gemma_vocabulary(*controls):
    tokens = ["<bos>", "<eos>", *controls, *"▁\nabcuser<>", "ab", "bc", "<b>"]
    kinds = [3] * (2 + len(controls)) + [1] * (len(tokens) - 2 - len(controls))
    return {"model": "llama", "tokens": tokens, "token_type": kinds, "bos_token_id": 0, "eos_token_id": 1}


def test_the_tokens_of_gemma4(tmp_path):
    own = gemma_vocabulary("<|turn>")
    own |= {"pre": "gemma4", "merges": ["a b", "b c"], "add_bos_token": False}
    tokenizer = tokenizer_of(
        "gemma4 small", tmp_path / "blob", **own, scores=list(map(float, range(len(own["tokens"]))))
    )
    assert pieces(tokenizer, "<|turn>u abc") == ["<bos>", "<|turn>", "u", "▁", "ab", "c"]


def test_the_tokens_and_template_of_gemma3(tmp_path):
    own = gemma_vocabulary("<start_of_turn>")
    padding = [f"[PAD{index}]" for index in range(tiny.VOCAB - len(own["tokens"]))]
    own["tokens"] += [*padding, "<image_soft_token>"]
    own["token_type"] += [4] * (len(padding) + 1)
    scores = [-1.0 if token in ("ab", "bc") else 0.0 for token in own["tokens"]]
    tokenizer = tokenizer_of("gemma3", tmp_path / "blob", **own, scores=scores, pre="default", merges=None)
    assert pieces(tokenizer, "<start_of_turn>u ab<b>") == ["<bos>", "<start_of_turn>", "u", "▁", "ab", "<b>"]
    assert tokenizer.token_id("<image_soft_token>") is tokenizer.token_id("[PAD0]") is None
    messages = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    turns = "user\ns\n\nu", "model\na", "user\nu"
    expected = "".join(f"<start_of_turn>{turn}<end_of_turn>\n" for turn in turns) + "<start_of_turn>model\n"
    assert tokenizer.wrapped.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)[5:] == expected


@pytest.mark.parametrize(
    ("case", "pre"), [("gpt-oss", "gpt-4o"), ("ministral3", "tekken"), ("lfm2", "lfm2"), ("mistral", "llama-bpe")]
)
def test_a_splitting_rule_that_is_not_named(case, pre, tmp_path):
    tokens = tokenizer_settings()["tokenizer.ggml.tokens"]
    tokens[:2] = "<|start_header_id|>", "<|eot_id|>"
    ours = tokenizer_of(case, tmp_path / "blob", pre="default", tokens=tokens)
    theirs = tokenizer_of("granite", tmp_path / "m", pre=pre, tokens=tokens)
    assert repr(ours.wrapped.backend_tokenizer.pre_tokenizer) == repr(theirs.wrapped.backend_tokenizer.pre_tokenizer)


def test_every_listed_end_token_ends_a_reply(tmp_path):
    path = write_as_ollama("granite", tmp_path / "blob", {"tokenizer.ggml.eos_token_ids": [3, 4]})
    assert open_model(str(path)).eos_ids == {3, 4, tiny.EOS}


@pytest.mark.parametrize(("case", "thought"), [("gemma4 small", ""), ("gemma4 moe", "<|channel>thought\n<channel|>")])
def test_gemma4_chats_with_tools_though_its_file_has_no_template(case, thought, tmp_path, monkeypatch):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(253)), "a", "b", "ab", "<s>", "</s>"]
    tokens += ["<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>"]
    own = {"model": "llama", "tokens": tokens, "token_type": [1] * 256 + [3] * 8, "merges": ["a b"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()} | {"tokenizer.chat_template": None}
    parameters = {"type": "object", "properties": {"port": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": parameters}}]
    with LLM(write_as_ollama(case, tmp_path / "blob", metadata)) as llm:
        tiny.recite(llm._parts, '<|tool_call>call:tide{port:<|"|>Cork<|"|>}<tool_call|>', monkeypatch)
        [result] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=60), tools=tools)
    declared = "tide{description:'Tides',parameters:{properties:{port:{type:'STRING'}},type:'OBJECT'}}"
    system = f"<|turn>system\n<|tool>declaration:{declared}<tool|><turn|>\n".replace("'", '<|"|>')
    assert result.prompt == f"<s>{system}<|turn>user\nHi<turn|>\n<|turn>model\n{thought}"
    assert result.outputs[0].message["tool_calls"][0]["function"]["name"] == "tide"


def test_a_missing_tensor_is_not_blamed_on_the_download(tmp_path):
    path = write(model_of("granite"), tmp_path / "m", edit=lambda tensors: dict(list(tensors.items())[:-2]))
    with pytest.raises(SaguaroError, match=r"lack the tensor .* use another conversion"):
        open_model(str(path))
