"""An engine's settings: the keywords of `LLM`, which are also the command's flags."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from saguaro.errors import OptionError
from saguaro.options import Options, flag, one_of, option, real, whole
from saguaro.request import MAX_LOOKAHEAD, MAX_TREE_NODES


def _source(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name.strip():
        raise ValueError("a hub id or a path")
    return name


def _adapters(value: object) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name.strip() for name in value):
        raise ValueError("a mapping from names to adapters")
    return {name: _source(source) for name, source in value.items()}


def _folder(value: object) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name.strip():
        raise ValueError("the path of a folder")
    return name


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("text")
    return value.strip()


def check_address(value: object) -> str:
    match = re.fullmatch(r"(?:tcp://)?(\[[\da-fA-F:.]+\]|[\w.-]+):(\d{1,5})", str(value))
    if not match or int(match[2]) > 65535:
        raise ValueError("an address like tcp://host:port")
    return f"tcp://{match[1]}:{match[2]}"


def _device(value: object) -> str:
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", str(value)):
        raise ValueError("cpu, cuda, cuda:N or mps")
    return "cuda:0" if str(value) == "cuda" else str(value)


_precision = one_of("none", "int8", "int4")


@dataclass(frozen=True)
class Settings(Options):
    model: str = option("", _source, "The target: a hub id, repo:QUANT, a folder or a GGUF file.")
    draft: str | None = option(
        None, _source, "A small model, a head such as EAGLE-3, mtp, auto, module:Class, or ngram (the default)."
    )
    mode: str = option("auto", one_of("auto", "ar", "sd", "ssd"), "auto, ar (plain), sd or ssd.")
    quantization: str | None = option(None, _precision, "The target's weights: none (the default), int8 or int4.")
    draft_quantization: str | None = option(
        None,
        one_of("none", "int8", "int5", "int4"),
        "The draft's weights: also int5. By default int5 on a CPU, and int8 on a GPU.",
    )
    threads: int | None = option(None, whole(1, 1024), "The target's CPU threads.")
    draft_threads: int | None = option(None, whole(1, 1024), "The speculator's CPU threads, in ssd.")
    lookahead: int | None = option(
        None, whole(1, MAX_LOOKAHEAD), "A proposal's depth (K). Alone, it makes a chain. By default, what pays."
    )
    tree_nodes: int | None = option(
        None, whole(1, MAX_TREE_NODES), "Draft a tree of this many tokens a round. By default, what pays."
    )
    cache_budget: int | None = option(
        None, whole(1, 256), "Outcomes drafted ahead a round (B); by default, as many as fit."
    )
    coupling: str = option("gumbel", one_of("gumbel", "rejection"), "gumbel (shared noise) or rejection.")
    saguaro_c: float = option(1.0, real(0, 1), "Under rejection, C of Saguaro sampling; 1 is off.")
    fan_out: str = option(
        "probability",
        one_of("probability", "geometric", "uniform", or_class=True),
        "The planner: probability, geometric, uniform or module:Class.",
    )
    backup: str = option(
        "auto",
        one_of("auto", "draft", "ngram", "random", "none", or_class=True),
        "What drafts after a miss: auto, draft, ngram, random, none or module:Class.",
    )
    interrupt_drafting: bool = option(True, flag, "Stop drafting ahead as soon as the outcome arrives.")
    device: str | None = option(None, _device, "The target's device: cpu, cuda, cuda:N or mps.")
    draft_device: str | None = option(None, _device, "The draft's device.")
    n_gpu_layers: int | None = option(
        None, whole(0), "Layers on the card; the CPU takes the first ones. By default, as many as fit."
    )
    n_cpu_moe: int | None = option(None, whole(0), "Keep the experts of this many first layers on the CPU.")
    tensor_parallel_size: int = option(1, whole(1, 256), "Ranks that share the target, each with a GPU or some cores.")
    speculator: str | None = option(
        None, check_address, "Draft on another host: the tcp://host:port of saguaro speculator."
    )
    gpu_memory_utilization: float = option(0.9, real(0, 1, above=True), "The share of a GPU's memory to fill.")
    dtype: str = option(
        "auto", one_of("auto", "float32", "float16", "bfloat16"), "The weights' type; auto keeps the file's."
    )
    kv_cache_dtype: str = option(
        "auto", one_of("auto", "int8"), "int8 halves the target's KV cache, and changes the text slightly."
    )
    backend: str = option("auto", one_of("auto", "torch", "triton"), "torch runs the plain definition of each op.")
    load_format: str = option("auto", one_of("auto", "dummy"), "dummy makes the weights up, for timing.")
    max_model_len: int | None = option(None, whole(2), "Most tokens in a prompt and its output.")
    kv_cache_tokens: int | None = option(None, whole(2), "Tokens that the KV cache holds in all.")
    max_num_seqs: int | None = option(None, whole(1, 4096), "Most sequences decoded together.")
    enable_prefix_caching: bool = option(True, flag, "Reuse the KV of prompts that start alike.")
    prompt_cache: str | None = option(
        None, _folder, "Keep the KV of prompts in this folder, for later starts. It gives away their text."
    )
    prompt_cache_gb: float = option(10.0, real(0, 1e6, above=True), "The most that the folder keeps.")
    lora: str | None = option(None, _source, "A LoRA adapter for the model: peft's folder, a hub id or a GGUF file.")
    lora_modules: Mapping[str, str] | None = option(
        None, _adapters, "Adapters that each request may choose among; as a flag, NAME=PATH."
    )
    mmproj: str | None = option(None, _source, "The vision tower of a GGUF model, if it does not lie beside it.")
    revision: str | None = option(None, _text, "The target's branch, tag or commit on the hub.")
    draft_revision: str | None = option(None, _text, "The draft's.")
    hf_token: str | None = option(
        None, _text, "For gated models; by default HF_TOKEN or the saved login.", is_secret=True
    )
    chat_template: str | None = option(None, _source, "A Jinja file, or the template itself, in place of the model's.")
    allow_control_tokens: bool = option(False, flag, "Let the text of a chat message spell control tokens.")
    trace: str | None = option(None, _source, "Write a timeline for Perfetto to this file, new or an earlier trace.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.speculator and self.mode == "sd":
            raise OptionError("mode 'sd' drafts on this host; a speculator on another runs in mode 'ssd'")
        if not (self.draft or self.speculator) and self.mode in ("sd", "ssd"):
            raise OptionError(f"mode {self.mode!r} needs a draft: name a small model, a head, or ngram")
        if self.tree_nodes and self.coupling == "rejection":
            raise OptionError(
                "tree_nodes needs the coupling 'gumbel': rejection sampling tests one drafted token at a position, "
                "and would be biased by a choice among several"
            )
        if self.asks_for_split and self.tensor_parallel_size > 1:
            raise OptionError("ranks cannot split a model with the CPU; leave out n_gpu_layers and n_cpu_moe")
        if self.prompt_cache and (self.tensor_parallel_size > 1 or not self.enable_prefix_caching):
            raise OptionError("prompt_cache needs enable_prefix_caching, and a tensor_parallel_size of 1")
        if self.saguaro_c != 1 and self.coupling != "rejection":
            raise OptionError("saguaro_c applies only under the coupling 'rejection'")

    @property
    def asks_for_split(self) -> bool:
        return self.n_gpu_layers is not None or self.n_cpu_moe is not None
