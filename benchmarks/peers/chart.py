"""Draws the chart of the README from the lines that against_llama_cpp.py prints for one model."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

# By workload, and by whether Saguaro may draft.
PANELS = {
    ("greedy", True): "Decoding",
    ("greedy", False): "Without drafts",
    ("long", True): "At a context of 2,000",
    ("concurrent", True): "Eight at once",
    ("prefill", True): "Reading a prompt",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.log.read_text().splitlines() if '"workload"' in line]
    found = {(row["workload"], row["mode"] != "ar"): row for row in rows}
    figure = Figure(figsize=(10, 2.8), layout="constrained", dpi=110)
    for axes, (key, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        row = found[key]
        axes.bar("Faster peer", max(row["peers"]), color="#9aa097")
        axes.bar_label(axes.bar("Saguaro", row["saguaro"], color="#2f8a48"), [f"{row['ratio'][0]:.2f}x"])
        axes.set_title(title, fontsize=11)
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("tokens/s")
    figure.savefig(options.picture)


if __name__ == "__main__":
    main()
