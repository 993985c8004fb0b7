"""Tiny random heads with their targets, each saved in its public format and run by code that is not ours.

An oracle's `logits(text, verified)` are those for the token after `text`, when its first `verified` tokens have
been chosen by the target and the others drafted. The target has then run all of those but the last.
"""

import copy
import json
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

from tests import gguf_writer, tiny
from tests.families import cases
from tests.families.cases import FULL, SLIDING

DEPTH = 8
LAYER = {
    "vocab_size": tiny.VOCAB,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
}
KEPT = torch.tensor([token for token in range(tiny.VOCAB) if token % 7 != 3])


def randomized(module, seed=1):
    torch.manual_seed(seed)
    for name, tensor in module.named_parameters():
        is_gain = tensor.dim() == 1 and "bias" not in name
        tensor.data = is_gain + torch.randn_like(tensor) * (0.2 if is_gain else 1.5 / tensor.shape[-1] ** 0.5)
    return module.eval().requires_grad_(False)


def write_head(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    return str(folder)


@dataclass
class Mistakes:
    """For showing that the comparison can fail."""

    tap: int = 0
    position: int = 0


class Oracle:
    can_run_ahead = True

    def __init__(self):
        self.mistakes = Mistakes()

    def states(self, tokens, layers):
        """The engine carries them in bfloat16."""
        every = self.target(torch.tensor([tokens]), use_cache=False, output_hidden_states=True).hidden_states
        return torch.cat([every[layer + self.mistakes.tap] for layer in layers], -1).bfloat16().float()


class Eagle3(Oracle):
    """Assembled from transformers' Llama layer. `SpeculatorsEagle3` is the authors' own, where it is installed."""

    def __init__(self, folder, form="speculators", layers=1, width=48, reduced=True, aux_layers=None, **switches):
        super().__init__()
        self.target = tiny.random_model(num_hidden_layers=DEPTH, initializer_range=0.12)
        self.switches, self.aux_layers = switches, aux_layers or [2, DEPTH // 2, DEPTH - 3]
        self.kept = KEPT if reduced else torch.arange(tiny.VOCAB)
        self.config = transformers.LlamaConfig(**LAYER | {"hidden_size": width, "num_hidden_layers": layers})
        self.config._attn_implementation = "sdpa"
        self.head = randomized(self.modules(width))
        tensors = self.head.state_dict()
        if reduced:
            tensors["d2t"] = self.kept - torch.arange(len(self.kept))
            tensors["t2d"] = torch.isin(torch.arange(tiny.VOCAB), self.kept)
        own = switches | {"draft_vocab_size": len(self.kept), "eagle_aux_hidden_state_layer_ids": aux_layers}
        own |= {"target_hidden_size": 48} if width != 48 else {}
        if form == "speculators":
            config = own | {"speculators_model_type": "eagle3", "transformer_layer_config": self.config.to_diff_dict()}
        else:
            config = self.config.to_diff_dict() | own | {"architectures": ["LlamaForCausalLM"]}
            tensors = {key.replace("layers.0.", "midlayer."): tensor for key, tensor in tensors.items()}
            self.head.embed_tokens.weight.data = self.target.model.embed_tokens.weight.data
            del tensors["embed_tokens.weight"]
        self.model, self.draft = tiny.save(self.target, folder / "target"), write_head(folder / "head", config, tensors)
        if form == "pickle":
            (folder / "head/model.safetensors").unlink()
            torch.save(tensors, folder / "head/pytorch_model.bin")

    def modules(self, width):
        head, aux_layers = nn.Module(), len(self.aux_layers)
        head.embed_tokens, head.lm_head = nn.Embedding(tiny.VOCAB, width), nn.Linear(width, len(self.kept), bias=False)
        head.fc, head.norm = nn.Linear(aux_layers * 48, width, bias=False), llama.LlamaRMSNorm(width)
        head.layers = nn.ModuleList(
            llama.LlamaDecoderLayer(self.config, i) for i in range(self.config.num_hidden_layers)
        )
        head.layers[0].hidden_norm = llama.LlamaRMSNorm(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(head.layers[0].self_attn, name).out_features
            setattr(head.layers[0].self_attn, name, nn.Linear(2 * width, outputs, bias=False))
        if self.switches.get("norm_before_fc"):
            head.input_norm = llama.LlamaRMSNorm(aux_layers * 48)
        if self.switches.get("fc_norm"):
            head.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(48) for _ in range(aux_layers))
        return head

    def logits(self, text, verified):
        found = torch.full((tiny.VOCAB,), -torch.inf)
        found[self.kept] = self.reduced_logits(text, verified)
        return found

    def reduced_logits(self, text, verified):
        head, aux_states = self.head, self.states(text[: verified - 1], self.aux_layers)
        if hasattr(head, "fc_norm"):
            aux_states = torch.cat(
                [norm(x) for norm, x in zip(head.fc_norm, aux_states.split(48, -1), strict=True)], -1
            )
        states = head.fc(getattr(head, "input_norm", nn.Identity())(aux_states))
        for length in range(verified, len(text) + 1):
            output = self.step(text[1:length], states)[:, -1:]
            states = torch.cat([states, head.norm(output) if self.switches.get("norm_output") else output], 1)
        return head.lm_head(head.norm(output))[0, 0]

    def step(self, tokens, states):
        first, positions = self.head.layers[0], torch.arange(len(tokens))[None]
        positions[0, -1] += self.mistakes.position
        angles = llama.LlamaRotaryEmbedding(self.config)(states, positions)
        embedded, normed = self.head.embed_tokens(torch.tensor([tokens])), first.hidden_norm(states)
        mixed = first.self_attn(torch.cat([first.input_layernorm(embedded), normed], -1), angles, None)[0]
        x = mixed + (normed if self.switches.get("norm_before_residual") else states)
        x = x + first.mlp(first.post_attention_layernorm(x))
        for layer in self.head.layers[1:]:
            x = layer(x, position_embeddings=angles)
        return x


class SpeculatorsEagle3(Eagle3):
    """Its forward is a training step, in which row i of step s has drafted s tokens past the state i."""

    def __init__(self, folder, kind="llama", layers=1, aux_layers=None, **switches):
        from speculators import SpeculatorsConfig, VerifierConfig
        from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
        from speculators.proposals import GreedyTokenProposalConfig

        Oracle.__init__(self)
        self.target = tiny.random_model(num_hidden_layers=DEPTH, initializer_range=0.12)
        self.model, self.draft = tiny.save(self.target, folder / "target"), str(folder / "head")
        self.kept, self.aux_layers = KEPT, aux_layers or [2, DEPTH // 2, DEPTH - 3]
        layer = transformers.AutoConfig.for_model(kind, **LAYER, num_hidden_layers=layers)
        layer._attn_implementation = "eager"
        verifier = VerifierConfig(name_or_path=self.model, architectures=["LlamaForCausalLM"])
        config = Eagle3SpeculatorConfig(
            transformer_layer_config=layer,
            draft_vocab_size=len(KEPT),
            eagle_aux_hidden_state_layer_ids=aux_layers,
            speculators_config=SpeculatorsConfig(
                algorithm="eagle3",
                proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
                default_proposal_method="greedy",
                verifier=verifier,
            ),
            **switches,
        )
        self.head = randomized(Eagle3DraftModel(config))
        self.head.load_vocab_mappings(torch.isin(torch.arange(tiny.VOCAB), KEPT), KEPT - torch.arange(len(KEPT)))
        self.head.save_pretrained(self.draft)

    def reduced_logits(self, text, verified):
        steps, tokens = [], torch.tensor([text[1:]])
        with self.head.lm_head.register_forward_hook(lambda module, inputs, output: steps.append(output)):
            states = self.states(text[:-1], self.aux_layers)
            self.head(states, tokens, torch.zeros_like(tokens), ttt_steps=len(text) - verified + 1)
        return steps[-1][0, verified - 2]


class Mtp(Oracle):
    """transformers' MtpModel, which also reads the saved tensors by their published names."""

    def __init__(self, folder, case="qwen3.5", form="safetensors"):
        from transformers.modeling_layers import MtpModel

        super().__init__()
        family, changes = cases.CASES[case]
        text_model = tiny.random_model(family, **changes | {"initializer_range": 0.1})
        self.model, self.draft = tiny.save(text_model, folder / "target"), "mtp"
        layer = randomized(copy.deepcopy(text_model.model.layers[-1]))
        own = {f"layers.0.{key}": tensor - int("norm" in key) for key, tensor in layer.state_dict().items()}
        own |= {f"{name}.weight": 0.3 * torch.randn(64) for name in self.NORMS} | {
            "fc.weight": torch.randn(64, 128) / 8
        }
        file = folder / "target/model.safetensors"
        save_file(load_file(file) | {f"mtp.{key}": tensor for key, tensor in own.items()}, file, {"format": "pt"})
        self.target = transformers.AutoModelForCausalLM.from_pretrained(self.model).requires_grad_(False)
        self.target.config.num_mtp_layers, self.target.config.mtp_layer_types = 1, [FULL]
        self.head = MtpModel.from_pretrained(self.target).eval().requires_grad_(False)
        if form != "safetensors":
            self.model = str(self.write_gguf(folder, text_model, layer, own, is_apart=form == "two files"))

    NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}  # noqa: RUF012

    def write_gguf(self, folder, text_model, layer, own, is_apart):
        """As llama.cpp's converter does: one more block, with the head's other tensors inside it."""
        longer, depth = copy.deepcopy(text_model), len(text_model.model.layers)
        layer.load_state_dict({key.removeprefix("layers.0."): own[key] for key in own if key.startswith("layers.")})
        longer.model.layers.append(layer)
        longer.config.num_hidden_layers += 1
        longer.config.layer_types = [*longer.config.layer_types, FULL]
        extra = {f"blk.{depth}.nextn.{new}.weight": own[f"{old}.weight"] + 1 for old, new in self.NORMS.items()}
        extra[f"blk.{depth}.nextn.eh_proj.weight"] = own["fc.weight"]
        metadata = {f"{gguf_writer.ARCHITECTURES[longer.config.model_type]}.nextn_predict_layers": 1}

        def edit(tensors):
            is_kept = {key: not is_apart or key.startswith((f"blk.{depth}.", "token", "output")) for key in tensors}
            return {key: tensor for key, tensor in tensors.items() if is_kept[key]} | extra

        path = gguf_writer.write(longer, folder / f"{'mtp-' * is_apart}m.gguf", metadata=metadata, edit=edit)
        return gguf_writer.write(text_model, folder / "m.gguf") if is_apart else path

    def logits(self, text, verified):
        states = self.states(text[: verified - 1], [len(self.target.model.layers)])
        for length in range(verified, len(text) + 1):
            positions = torch.arange(1, length)[None]
            positions[0, -1] += self.mistakes.position
            cache = transformers.cache_utils.MtpCache(config=self.head.config)
            output = self.head.forward_layer(0, states, positions, cache, input_ids=torch.tensor([text[1:length]]))
            states = torch.cat([states, output[:, -1:]], 1)
        return self.head.shared_head(output[0, -1])


class DFlash(Oracle):
    """The authors' package."""

    BLOCK = 8

    def __init__(self, folder, second=False, layer=None, target=None, **own):
        from dflash.model import DFlash2DraftModel, DFlashDraftModel

        super().__init__()
        self.target = tiny.random_model(**{"num_hidden_layers": DEPTH, "initializer_range": 0.12} | (target or {}))
        own |= {"mask_token_id": 200, "block_size": self.BLOCK}
        if second:
            own |= {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 40}
        config = transformers.Qwen3Config(
            **LAYER | (layer or {}), num_hidden_layers=2, num_target_layers=DEPTH, dflash_config=own
        )
        self.head = randomized((DFlash2DraftModel if second else DFlashDraftModel)(config))
        tensors = {key.replace("codebook.weight", "codebook"): one for key, one in self.head.state_dict().items()}
        self.model = tiny.save(self.target, folder / "target")
        self.draft = write_head(folder / "head", config.to_diff_dict(), tensors)

    def logits(self, text, verified, known=None):
        """The tokens up to `known` stand in the block in place of masks."""
        head, known = self.head, text[verified - 1 : known or verified]
        block = torch.tensor([known + [head.mask_token_id] * (self.BLOCK - len(known))])
        positions = torch.arange(verified - 1 + self.BLOCK)[None]
        positions[0, verified - 1 :] += self.mistakes.position
        scale = head.config.dflash_config.get("input_embedding_scale", 1)
        context = self.states(text[: verified - 1], [layer + 1 for layer in head.target_layer_ids])
        hidden = head(positions, noise_embedding=scale * self.target.model.embed_tokens(block), target_hidden=context)
        row = hidden[:, len(text) - verified + 1, None]
        logits = head.compute_logits(row, self.target.lm_head)
        if not hasattr(head, "candidate_selector"):
            return logits[0, 0]
        # The selector gives chances, which fix its scores but for a constant.
        _, candidates, chances = head.candidate_selector.select(row, logits, torch.tensor(text[-1:]), temperature=1.0)
        return torch.full((tiny.VOCAB,), -torch.inf).scatter(0, candidates[0, 0], chances[0, 0].log())


class SpeculatorsDFlash(Oracle):
    """Its forward is a training step, which drafts a block at each anchor that the loss mask allows."""

    BLOCK = DFlash.BLOCK

    def __init__(self, folder):
        from speculators import SpeculatorsConfig, VerifierConfig
        from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig
        from speculators.proposals import GreedyTokenProposalConfig

        super().__init__()
        self.target = tiny.random_model(num_hidden_layers=DEPTH, initializer_range=0.12)
        self.model, self.draft = tiny.save(self.target, folder / "target"), str(folder / "head")
        layer = transformers.Qwen3Config(**LAYER | WINDOWED | {"sliding_window": 100}, num_hidden_layers=2)
        layer._attn_implementation = "eager"
        config = DFlashSpeculatorConfig(
            transformer_layer_config=layer,
            draft_vocab_size=tiny.VOCAB,
            aux_hidden_state_layer_ids=[1, 4, 6],
            mask_token_id=200,
            speculators_config=SpeculatorsConfig(
                algorithm="dflash",
                proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
                default_proposal_method="greedy",
                verifier=VerifierConfig(name_or_path=self.model, architectures=["LlamaForCausalLM"]),
            ),
        )
        self.head = randomized(DFlashDraftModel(config))
        self.head.load_verifier_weights()
        self.head.save_pretrained(self.draft)

    def logits(self, text, verified):
        tokens = torch.tensor([text[:verified] + [0] * 2 * self.BLOCK])
        states = self.states(tokens[0].tolist(), self.head.target_layer_ids)
        is_anchor = torch.arange(tokens.shape[1])[None] == verified - 1
        arguments = (states, tokens, is_anchor.float(), states[..., :48], torch.zeros_like(tokens))
        return self.head._backbone_forward(*arguments, max_anchors=1)[1][0, len(text) - verified + 1]


class Assistant(Oracle):
    can_run_ahead = False

    def __init__(self, folder, case="gemma4 small", **own):
        super().__init__()
        self.target = cases.model_of(case)
        family, changes = cases.CASES[case]
        sizes = {key: changes.get(key) for key in ("attention_k_eq_v", "num_global_key_value_heads") if key in changes}
        text = LAYER | {"hidden_size": 32, "head_dim": changes.get("head_dim", 12), "global_head_dim": 32} | sizes
        text |= {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "model_type": family}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"sliding_window": changes["sliding_window"]}
        width = self.target.config.hidden_size
        kind = family.replace("_text", "_assistant")
        config = transformers.AutoConfig.for_model(kind, text_config=text, backbone_hidden_size=width, **own)
        self.head = randomized(transformers.AutoModelForCausalLM.from_config(config))
        for layer in self.head.model.layers:
            layer.layer_scalar.fill_(0.8)
            layer.self_attn.q_norm.weight *= 0.3  # its scores have no other scale
        if self.head.masked_embedding:
            self.head.masked_embedding.token_ordering.copy_(torch.randperm(tiny.VOCAB))
        self.model, self.draft = tiny.save(self.target, folder / "target"), str(folder / "head")
        self.head.save_pretrained(self.draft)

    def logits(self, text, verified):
        run = self.target.model(torch.tensor([text[: verified - 1]]), use_cache=False, return_shared_kv_states=True)
        # Between passes, a window's cache holds the positions that the next token sees.
        seen = {FULL: verified, SLIDING: self.target.config.sliding_window - 1}
        cache = {kind: [x[:, :, -seen[kind] :] for x in both] for kind, both in run.shared_kv_states.items()}
        state = self.states(text[: verified - 1], [len(self.target.model.layers)])[:, -1:]
        position = torch.tensor([[verified - 1 + self.mistakes.position]])
        for token in text[verified - 1 :]:
            inputs = torch.cat([self.target.model.embed_tokens(torch.tensor([[token]])), state], -1)
            output = self.head(inputs_embeds=inputs, position_ids=position, shared_kv_states=cache)
            state = output.last_hidden_state
        logits = output.logits[0, 0]
        # Outside its best clusters it puts a floor, where we put minus infinity.
        return logits.masked_fill(logits == logits.min(), -torch.inf) if self.head.masked_embedding else logits


WINDOWED = {"use_sliding_window": True, "sliding_window": 11, "layer_types": [SLIDING, FULL]}
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 12, "centroid_intermediate_top_k": 9}
HEADS = {
    "eagle3": (Eagle3, {"form": "original"}),
    "eagle3, pickled": (Eagle3, {"form": "pickle", "reduced": False}),
    "eagle3, two layers": (
        Eagle3,
        {"layers": 2, "aux_layers": [1, 6], "norm_before_residual": True, "norm_before_fc": True},
    ),
    "eagle3, narrow": (Eagle3, {"width": 32, "fc_norm": True, "norm_output": True}),
    "mtp": (Mtp, {}),
    "mtp, experts in gguf": (Mtp, {"case": "qwen3.5 moe", "form": "gguf"}),
    "mtp, in its own gguf": (Mtp, {"form": "two files"}),
    "dflash": (DFlash, {}),
    "dflash, windowed": (DFlash, {"layer": WINDOWED, "output_multiplier": 1.5, "final_logit_softcapping": 4.0}),
    "dflash, for gemma": (DFlash, {"target": {"family": "gemma3_text", "query_pre_attn_scalar": 12}}),
    "dflash 2": (
        DFlash,
        {
            "second": True,
            "layer": WINDOWED | {"is_causal": False},
            "target_layer_ids": [0, 3, 5],
            "input_embedding_scale": 2,
        },
    ),
    "assistant": (Assistant, {}),
    "assistant, clustered": (Assistant, {"case": "gemma4 moe", **CLUSTERED}),
    "assistant, unified": (Assistant, {"case": "gemma4 unified"}),
}
# These need an environment of their own; see check-speculators.
IN_SPECULATORS = {
    "speculators": (SpeculatorsEagle3, {}),
    "speculators, qwen3": (SpeculatorsEagle3, {"kind": "qwen3", "fc_norm": True, "norm_output": True}),
    "speculators, dflash": (SpeculatorsDFlash, {}),
    "speculators, two layers": (SpeculatorsEagle3, HEADS["eagle3, two layers"][1]),
}
# One of each kind.
KINDS = ["eagle3", "mtp", "dflash", "dflash 2", "assistant"]
