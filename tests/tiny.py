"""Tiny random checkpoints, written by transformers, and engines on them."""

import copy

import numpy as np
import tokenizers
import torch
import transformers

from saguaro.checkpoints.loader import load_decoder
from saguaro.checkpoints.precision import Precision
from saguaro.checkpoints.sources import open_model
from saguaro.kv.batch import Batch, BranchRows, Span
from saguaro.kv.hybrid import pool_of
from saguaro.kv.pages import HybridConfig
from saguaro.models.aux_states import NO_AUX_LAYERS
from saguaro.models.shard import WHOLE
from saguaro.ops.backend import Draws
from saguaro.ops.cpu import CpuBackend
from saguaro.runtime.runner import Runner

BOS, EOS = 256, 257
VOCAB = 264
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'tool' and not m.tool_call_id %}"
    "{{ raise_exception('a tool result needs its call') }}{% endif %}[{{ m.role }}]{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def byte_tokenizer(swap=None):
    """A token for each byte, two special tokens, and a few merges."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("t", "h"), ("th", "e"), ("a", "n"), ("i", "n"), ("e", "r"), ("o", "n")]
    names = [*alphabet, "<s>", "</s>", *(a + b for a, b in merges)]
    if swap:
        names[swap[0]], names[swap[1]] = names[swap[1]], names[swap[0]]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def config_of(family="llama", **changes):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 1024,
        "initializer_range": 0.25,
        "pad_token_id": None,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    return transformers.AutoConfig.for_model(family, **settings | changes)


def random_model(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    return randomized(transformers.AutoModelForCausalLM.from_config(config_of(family, **changes)))


def randomized(model):
    model.eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        # Norms and scales start as ones, and biases and some routers as zeros, which would hide mistakes.
        if tensor.dim() == 1 or not tensor.any():
            tensor += 0.2 * torch.randn_like(tensor)
        if name.endswith("A_log"):
            tensor -= 3  # or the state would decay within a token
    return model


def perturbed(model, amount=0.03):
    """A draft that often agrees with `model`."""
    other = copy.deepcopy(model)
    torch.manual_seed(99)
    for parameter in other.parameters():
        parameter += amount * torch.randn_like(parameter)
    return other


def save(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)


def runner_for(
    folder,
    backend=None,
    pages=64,
    page_size=16,
    shard=WHOLE,
    reduce=None,
    aux_layers=NO_AUX_LAYERS,
    idle=None,
    **precision,
):
    backend = backend or CpuBackend()
    decoder = load_decoder(open_model(str(folder)), backend, Precision(**precision), shard=shard)
    shape = decoder.architecture
    hybrid = HybridConfig(shape.window, shape.is_recurrent, 4, 3, pages * page_size)
    return Runner(
        decoder,
        backend,
        pool_of(pages, page_size, idle, hybrid if shape.window or shape.is_recurrent else None),
        reduce,
        aux_layers,
    )


def forward(runner, spans):
    return torch.as_tensor(runner.forward(spans))


def draws(rows):
    """From a (temperature, floor, key) for each row."""
    temperatures, floors, keys = zip(*rows, strict=True)
    return Draws(np.array(temperatures, float), np.array(floors, float), np.array(keys, np.uint64))


def branches(pages, rows, page_size=16):
    """A batch of rows that each want logits, from (token, shared positions, private slots in order of position)."""
    tokens, shared, private = zip(*rows, strict=True)
    width = max(map(len, private))
    slots = [[*reversed(own), *[0] * (width - len(own))] for own in private]
    columns = ([0] * len(rows), tokens, shared, [len(own) - 1 for own in private], slots, range(len(rows)))
    return Batch.of([], page_size).with_branches(BranchRows([pages], np.array([0]), *map(np.array, columns)))


def all_logits(runner, tokens):
    return forward(runner, [Span(list(tokens), 0, list(range(runner.pool.pages)), len(tokens))])


def ids(results):
    return [result.outputs[0].token_ids for result in results]


def engine_of(llm):
    return llm._parts.engine


def child_of(llm):
    return engine_of(llm).speculator._channel.process


def recite(parts, text, monkeypatch):
    """Makes the next answers of an assembled engine this text."""
    tokenizer = parts.input_processor.tokenizer
    tokens = [*tokenizer.encode(text, special_tokens=False), *[tokenizer.eos_id] * 64]

    def decide(backend, logits, metadata, drafted):
        starts = [metadata.samplers[seq_index].sampling_params.first_end for seq_index in metadata.seq_indices]
        return [tokens[metadata.position(row) - start] for row, start in enumerate(starts)]

    monkeypatch.setattr(parts.engine.verifier.coupling, "decide", decide)
