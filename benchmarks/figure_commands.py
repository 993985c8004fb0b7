"""The commands behind each figure in the docs, for `benchmarks.figures`. Each is what follows `python -m`."""

import shlex
from pathlib import Path
from typing import NamedTuple

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGER_DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct"
OTHER_TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"

Figures = dict[str, list[str]]


class Inputs(NamedTuple):
    prompts: list[str]  # the last two files are chats
    gguf_folder: str
    llama_cpp: str
    ik_server: str
    out: Path

    @property
    def prompt_flag(self) -> str:
        return shlex.join(["--prompts", *self.prompts])

    def gguf(self, quantization: str, model: str = TARGET) -> str:
        return shlex.quote(f"{self.gguf_folder}/{model.partition('/')[2]}-{quantization}.gguf")

    @property
    def random_qwen(self) -> str:
        return self.output("qwen-Q4_0.gguf")

    @property
    def write_random_qwen(self) -> str:
        return f"tests.families.write_small_qwen {self.output('qwen')}"

    def program(self, name: str) -> str:
        """One of llama.cpp's environment."""
        return shlex.quote(f"{self.llama_cpp}/bin/{name}")

    def output(self, name: str) -> str:
        return shlex.quote(str(self.out / name))


def figures(inputs: Inputs) -> Figures:
    return _against_peers(inputs) | _modes(inputs) | _costs(inputs) | _studies(inputs)


def _against_peers(inputs: Inputs) -> Figures:
    """Each peer runs at every setting that has been its best for the workload on some machine."""
    llama = inputs.program("llama-server")
    ik = shlex.quote(inputs.ik_server)
    draft = f"-md {inputs.gguf('Q8_0', DRAFT)} --spec-type draft:n_max=3,p_min=0.0"
    repacked = [f"{ik} -rtr -fa off", f"{ik} -rtr -fa on"]
    drafting = [f"{command} {draft}" for command in repacked]
    reading = [f"{ik} -fa on", f"{ik} -fa off", f"{ik} -rtr -fa on"]
    mainline = f"{llama} -fa off"
    copiers = ("suffix:n_max=8,n_min=2,suffix_min_match_len=3", "ngram-simple:n_max=16,ngram_size_n=3,ngram_size_m=16")
    copying = [f"{repacked[0]} --spec-type {copier}" for copier in copiers]
    prefill = "--workloads prefill --draft ngram --num-prompts 12"
    q4_k_m = inputs.gguf("Q4_K_M")
    starting = shlex.quote(f"{mainline} -t 2 -c 4096 -np 1 -m {q4_k_m}")

    other_files = [inputs.gguf(quantization) for quantization in ("Q4_0", "Q8_0", "F16")]

    def race(model: str, peers: list[str], flags: str) -> str:
        commands = shlex.join(f"{peer} -t 2 -m {model}" for peer in peers)
        return f"benchmarks.peers.against_llama_cpp --model {model} --peers {commands} {inputs.prompt_flag} {flags}"

    def without_drafts(model: str, peer_flags: str = "") -> list[str]:
        flags = "--mode ar --num-prompts 4 --tokens 32"
        return [
            race(model, [peer + peer_flags for peer in peers], f"--workloads {workload} {flags}")
            for peers, workload in (([*repacked, mainline], "greedy"), (reading, "prefill"))
        ]

    return {
        "peers": [
            race(q4_k_m, [*drafting, *repacked], "--workloads greedy --num-prompts 6 --tokens 48"),
            race(q4_k_m, [repacked[1], *copying], "--workloads greedy edits --draft ngram --num-prompts 3 --tokens 48"),
            race(q4_k_m, [*reading, mainline], prefill),
            race(q4_k_m, [drafting[0], *repacked, mainline], "--workloads long --num-prompts 4 --tokens 32"),
            race(q4_k_m, repacked, "--workloads concurrent --tokens 48"),
        ],
        "chart": [f"benchmarks.peers.chart {inputs.output('peers.txt')} docs/plots/against-llama-cpp.png"],
        "peers-wide-prefill": [race(inputs.gguf(kind), reading, prefill) for kind in ("Q8_0", "BF16")],
        "peers-other-files": [
            race(model, peers, f"--workloads {workload} --num-prompts 4 --tokens 32")
            for model in other_files
            for peers, workload in ((drafting, "greedy"), (reading, "prefill"))
        ],
        "peers-smollm3": without_drafts(inputs.gguf("Q4_K_M", OTHER_TOKENIZER)),
        "peers-delta-net": [inputs.write_random_qwen, *without_drafts(inputs.random_qwen, " --jinja")],
        "startup": [
            f"benchmarks.peers.startup --llama-cpp {starting} -- {q4_k_m} {flags}" for flags in ("", f"--draft {DRAFT}")
        ],
    }


def _modes(inputs: Inputs) -> Figures:
    def bench(target: str, draft: str, flags: str, *variants: str, prompts: list[str] = inputs.prompts) -> str:
        files = shlex.join(word for file in prompts for word in ("--prompts", file))
        others = " ".join(f"--variant {variant}" for variant in variants)
        return f"saguaro bench {target} --draft {draft} {flags} {others} {files}"

    log, useless = map(inputs.output, ("rounds.jsonl", "useless"))
    head, head_log = map(inputs.output, ("head", "head-rounds.jsonl"))
    return {
        "ssd": [
            bench(TARGET, DRAFT, f"--lookahead 3 --num-prompts 6 --max-tokens 48 --round-log {log}"),
            f"saguaro plan --run {log}",
            bench(TARGET, LARGER_DRAFT, "--lookahead 3 --num-prompts 4 --max-tokens 48 --modes sd,ssd"),
        ],
        "auto": [
            bench(
                TARGET,
                DRAFT,
                "--quantization int4 --num-prompts 8 --modes auto",
                *(f"mode=sd,lookahead={lookahead}" for lookahead in (2, 3, 5)),
            ),
            bench(TARGET, DRAFT, "--quantization int8 --num-prompts 24 --concurrency 8 --modes ar,auto"),
            f"benchmarks.cpu.useless_draft {DRAFT} {useless}",
            bench(TARGET, useless, "--quantization int8 --num-prompts 4 --modes ar,auto"),
        ],
        "experts": [bench(inputs.gguf("Q8_0", EXPERTS), "ngram", "--num-prompts 12 --modes ar,auto")],
        "page": ["benchmarks.server.screenshot docs/plots/page.png"],
        "remote": ["benchmarks.cpu.remote_delay"],
        "self-draft": [
            bench(TARGET, TARGET, "--draft-quantization int4 --num-prompts 4 --max-tokens 48 --modes ar,auto")
        ],
        "other-tokenizer": [
            bench(
                OTHER_TOKENIZER,
                DRAFT,
                "--quantization int8 --num-prompts 8 --max-tokens 48 --modes ar,auto",
                "mode=sd,lookahead=4",
                "mode=ssd,lookahead=4,backup=draft",
            )
        ],
        "trained-head": [
            f"examples.train_eagle3 {head} --conversations 800",
            bench(
                DRAFT,
                head,
                f"--num-prompts 24 --max-tokens 96 --modes ssd --lookahead 4 --cache-budget 8 --round-log {head_log}",
                prompts=inputs.prompts[-2:],
            ),
            f"saguaro plan --run {head_log}",
        ],
    }


def _costs(inputs: Inputs) -> Figures:
    python = f"--python {inputs.program('python')} {inputs.prompt_flag}"
    return {
        "divergence": [
            f"benchmarks.peers.divergence {python} --tokens 1024 --gguf {inputs.gguf('Q8_0')} {inputs.gguf('Q4_0')}"
        ],
        "gguf-fidelity": [
            f"benchmarks.peers.gguf_fidelity {inputs.gguf('Q4_K_M')} {inputs.gguf('Q8_0', EXPERTS)} {python}"
        ],
        "roofline": [f"benchmarks.cpu.roofline {inputs.gguf('Q4_K_M')} {inputs.gguf('Q4_0')} --rows 1 8 16"],
        "row-cost": [
            inputs.write_random_qwen,
            f"benchmarks.cpu.row_cost {inputs.gguf('Q4_0')} {inputs.random_qwen} {inputs.gguf('Q4_0', EXPERTS)}",
        ],
        "copying": [
            f"benchmarks.cpu.copying {inputs.gguf('Q4_K_M')} {inputs.prompt_flag}",
            f"benchmarks.cpu.copying {OTHER_TOKENIZER} --quantization int4 {inputs.prompt_flag}",
        ],
        "one-service": [
            f"benchmarks.server.one_service {inputs.gguf('Q4_K_M')} {inputs.gguf('Q8_0')} {DRAFT} "
            f"--memory-for-two 4.7 {inputs.prompt_flag}"
        ],
        "adapter-cost": [f"benchmarks.cpu.adapter_cost {TARGET} {inputs.gguf('Q4_K_M')}"],
        "formats": [f"benchmarks.cpu.formats {DRAFT}"],
        "draft-cost": [f"benchmarks.cpu.draft_cost {inputs.prompt_flag}"],
        "overhead": ["benchmarks.cpu.overhead --quantization int8"],
        "http": ["benchmarks.server.through_http"],
        "scaling": ["benchmarks.cpu.scaling"],
        "fair-shares": ["benchmarks.cpu.fair_shares"],
        "limits": ["benchmarks.server.limits"],
    }


def _studies(inputs: Inputs) -> Figures:
    study = f"benchmarks.paper.studies {inputs.prompt_flag} --work {inputs.output('studies')}"
    plan = "saguaro plan --verify-ms 1:18,101:21"
    model = f"{plan} --draft-ms 1:2.7,101:3"
    head = f"{plan} --batch 1 --acceptance 0.78 --hit-rate 0.91"
    return {
        "hit-rates": [f"{study} --only hit-rates"],
        "trees": [f"{study} --only trees"],
        "speeds": [f"{study} --only speeds"],
        "heads": [f"{study} --only heads"],
        "small-card": [
            f"{study} --only recordings",
            f"benchmarks.paper.small_card {inputs.output('studies')}/scores-0.0.json",
        ],
        "forecasts": [
            f"{model} --acceptance 0.78 --hit-rate 0.91",
            f"{model} --acceptance 0.77 --hit-rate 0.86",
            *(
                f"{head} {drafter} --late-share {share}"
                for drafter in ("--drafter head --draft-ms 1:1,101:1.3", "--drafter block --draft-ms 1:4.16,101:20.16")
                for share in (1.0, 0.8, 0.6)
            ),
        ],
    }
