"""Draws the chart of the README from the lines that against_llama_cpp.py prints for one model."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

# By workload, and by whether the two sides have a draft model.
PANELS = {
    ("greedy", True): "Chat, with a draft",
    ("greedy", False): "Chat, with none",
    ("edits", False): "Code edits, with none",
    ("prefill", False): "Reading a prompt",
}
INSTRUCTION_SETS = {"avx2": "AVX2", "avx512": "AVX-512", "avx512bf16": "AVX-512"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.log.read_text().splitlines() if '"workload"' in line]
    found = {(INSTRUCTION_SETS.get(row["isa"], row["isa"]), row["workload"], row["has_draft"]): row for row in rows}
    names = sorted({name for name, _, _ in found}, reverse=True)
    figure = Figure(figsize=(10, 2.8), layout="constrained", dpi=110)
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        own = [found[name, *key] for name in names]
        places = range(len(own))
        peers = axes.bar([at - 0.2 for at in places], [max(row["peers"]) for row in own], 0.4, color="#9aa097")
        ours = axes.bar([at + 0.2 for at in places], [row["saguaro"] for row in own], 0.4, color="#2f8a48")
        axes.bar_label(ours, [f"{row['saguaro'] / max(row['peers']):.2f}x" for row in own])
        axes.set_xticks(places, names)
        axes.set_title(title, fontsize=11)
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend([peers, ours], ["ik_llama.cpp", "Saguaro"], loc="outside lower center", ncols=2, frameon=False)
    figure.axes[0].set_ylabel("tokens/s")
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
