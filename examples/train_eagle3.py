"""Trains a small EAGLE-3 head for a small chat model, on text that the model writes itself.

    python -m examples.train_eagle3 FOLDER

The model invents the questions too, so no benchmark's prompt is ever seen. The head is saved in EAGLE's own format.
"""

import argparse
import json
import random
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama

from saguaro import LLM, SamplingParams
from saguaro.config import Settings
from saguaro.launch.capacity import Capacity
from saguaro.launch.models import open_target, target_model
from saguaro.machine.placement import Placement
from saguaro.models.aux_states import AuxLayers

QUESTION_TOKENS, REPLY_TOKENS = 80, 176
# The head drafts this many tokens on its own states while it learns, which EAGLE-3 calls the training-time test.
STEPS = 3
BATCH = 8
# The head is taught a sharper distribution than the model's, since its first choice counts most.
SHARPNESS = 1.5


class Conversation(NamedTuple):
    tokens: Tensor
    reply_start: int
    states: Tensor  # [tokens, the three taps and then the final norm's output]


def write_conversations(name: str, count: int) -> list[tuple[list[int], list[int]]]:
    """Prompts and replies. Given a chat that stops where the user would speak, a chat model writes a question."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    opening = tokenizer.apply_chat_template([{"role": "user", "content": "@@"}], tokenize=False).partition("@@")[0]
    with LLM(name, quantization="int8", max_num_seqs=64) as llm:
        asking = [SamplingParams(temperature=1.0, min_p=0.02, seed=i, max_tokens=QUESTION_TOKENS) for i in range(count)]
        questions = [result.outputs[0].text for result in llm.generate([opening] * count, asking)]
        replying = [SamplingParams(temperature=0.5, seed=i, max_tokens=REPLY_TOKENS) for i in range(count)]
        results = llm.chat([[{"role": "user", "content": question}] for question in questions], replying)
    return [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]


def with_states(name: str, texts: list[tuple[list[int], list[int]]], depth: int) -> list[Conversation]:
    settings = Settings(name, quantization="int8")
    model = target_model(settings, open_target(settings), "cpu", {})
    model = replace(model, aux_layers=AuxLayers((2, depth // 2, depth - 3, depth)))
    runner = model.runner(Placement("cpu", torch.get_num_threads()), model.pool(Capacity.for_one(1024)))
    conversations = []
    for prompt, reply in texts:
        tokens, table = prompt + reply, runner.pool.table()
        table.reserve(len(tokens))
        runner.forward([table.span(tokens, 0)])
        [halves] = runner.kept_states.read([[table.slot(position) for position in range(len(tokens))]])
        table.release()
        states = torch.frombuffer(bytearray(halves), dtype=torch.bfloat16).view(len(tokens), -1)
        conversations.append(Conversation(torch.tensor(tokens), len(prompt), states))
    return conversations


class Head(nn.Module):
    """Its parameters have the names of EAGLE's checkpoints."""

    def __init__(self, config: transformers.LlamaConfig) -> None:
        super().__init__()
        hidden, self.head_dim = config.hidden_size, config.head_dim
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def forward(self, aux_states: Tensor, embeddings: Tensor) -> list[Tensor]:
        """The normalised output of each step. In step s, row i reads token i + 1 + s."""
        layer, attention, rows = self.midlayer, self.midlayer.self_attn, aux_states.shape[1]
        x, keys, values, outputs = self.fc(aux_states).float(), [], [], []
        for step in range(STEPS):
            embedded = embeddings[:, 1 + step : 1 + step + rows]
            both = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(x)], -1)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (one(both).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for one in projections)
            q, k = llama.apply_rotary_pos_emb(q, k, *self.rotary(q, torch.arange(rows)[None] + step))
            keys.append(k)
            values.append(v)
            # A row sees the first step of every row up to itself, and its own later steps.
            is_visible = torch.cat([torch.ones(rows, rows).tril(), *[torch.eye(rows)] * step], 1).bool()
            mixed = functional.scaled_dot_product_attention(
                q, torch.cat(keys, 2), torch.cat(values, 2), is_visible, enable_gqa=True
            )
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
            outputs.append(self.norm(x))
        return outputs


def loss_of(
    head: Head, batch: list[Conversation], embedding: Tensor, lm_head: Tensor, scales: Tensor
) -> tuple[Tensor, list[float]]:
    """The cross-entropy against the model's own distribution in the replies, and each step's agreement with it."""
    tokens = nn.utils.rnn.pad_sequence([one.tokens for one in batch], batch_first=True)
    states = nn.utils.rnn.pad_sequence([one.states for one in batch], batch_first=True)
    aux_states, final = states.split([len(scales), embedding.shape[1]], -1)
    places = torch.arange(tokens.shape[1])
    is_reply = torch.stack([(places >= one.reply_start) & (places < len(one.tokens) - 1) for one in batch])
    taught = (SHARPNESS * functional.linear(final[is_reply], lm_head).float()).softmax(-1)
    outputs = head(aux_states * scales, embedding[functional.pad(tokens, (0, STEPS))])
    total, agreements = torch.zeros(()), []
    for step, output in enumerate(outputs):
        logits = functional.linear(output.roll(1 + step, 1)[is_reply], lm_head).float()
        total = total + 0.8**step * functional.cross_entropy(SHARPNESS * logits, taught)
        agreements.append(float((logits.argmax(-1) == taught.argmax(-1)).float().mean()))
    return total, agreements


def train(
    head: Head, conversations: list[Conversation], embedding: Tensor, lm_head: Tensor, epochs: int, fast: bool
) -> None:
    # Some channels of the residual stream are far larger than others. Their scales end up inside `fc`.
    sample = torch.cat([one.states[one.reply_start :, : head.fc.in_features] for one in conversations[:100]])
    scales = sample.float().square().mean(0).rsqrt()
    matrices, vectors = ([one for one in head.parameters() if one.dim() == dim] for dim in (2, 1))
    optimizers = [torch.optim.Muon(matrices, 3e-3, adjust_lr_fn="match_rms_adamw"), torch.optim.Adam(vectors, 3e-3)]
    by_length = sorted(conversations, key=lambda one: len(one.tokens))
    batches = [by_length[start : start + BATCH] for start in range(0, len(by_length), BATCH)]
    order = [batch for epoch in range(epochs) for batch in random.Random(epoch).sample(batches, len(batches))]

    def rate(step: int) -> float:
        return min((step + 1) / 20, 1, 2 * (1 - step / len(order)))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, rate) for optimizer in optimizers]
    for step, batch in enumerate(order):
        with torch.autocast("cpu", enabled=fast):
            loss, agreements = loss_of(head, batch, embedding, lm_head, scales)
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {len(order)}: agreement", *(f"{one:.2f}" for one in agreements), flush=True)
    head.fc.weight.data *= scales


def save(head: Head, config: transformers.LlamaConfig, lm_head: Tensor, kept: Tensor, folder: Path) -> None:
    tensors = {name: tensor.bfloat16() for name, tensor in head.state_dict().items()}
    tensors["lm_head.weight"] = lm_head.bfloat16()
    tensors["d2t"] = kept - torch.arange(len(kept))
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), kept)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    changes = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "draft_vocab_size": len(kept),
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | changes, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the Llama family")
    parser.add_argument("--conversations", type=int, default=3200)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--draft-vocab", type=int, default=8192)
    parser.add_argument("--float32", action="store_true", help="faster on a CPU without bfloat16 arithmetic")
    options = parser.parse_args()
    start_s = time.perf_counter()

    def report(what: str) -> None:
        print(f"{(time.perf_counter() - start_s) / 60:.1f} minutes: {what}", flush=True)

    model = transformers.LlamaForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
    texts = write_conversations(options.model, options.conversations)
    report(f"{sum(len(reply) for _, reply in texts)} tokens of replies are written")
    conversations = with_states(options.model, texts, model.config.num_hidden_layers)
    report("their states are read")

    # The head's output matrix is the model's own, cut down to the commonest tokens, and is not trained.
    counts = Counter(token for _, reply in texts for token in reply)
    kept = torch.tensor(sorted(token for token, _ in counts.most_common(options.draft_vocab)))
    lm_head = model.lm_head.weight[kept]
    torch.manual_seed(0)
    head = Head(model.config)
    head.norm.weight.data = model.model.norm.weight.clone()
    if options.float32:
        conversations = [one._replace(states=one.states.float()) for one in conversations]
    train(head, conversations, model.model.embed_tokens.weight, lm_head, options.epochs, not options.float32)
    save(head, model.config, lm_head, kept, options.folder)
    report(f"the head is in {options.folder}")


if __name__ == "__main__":
    main()
