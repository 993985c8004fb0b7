"""Draws the chart of the README from the lines that against_llama_cpp.py prints: LOG OUT.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

PRECISIONS = {"none": "16 bits", "int8": "8 bits", "int4": "4 bits"}
PANELS = {"greedy": "Decoding, one request", "concurrent": "Eight requests at once", "prefill": "Reading a prompt"}

rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines() if '"workload"' in line]
found = {(row["workload"], row["quantization"]): row for row in rows}
figure = Figure(figsize=(10, 3.1), layout="constrained", dpi=110)
for axes, (workload, title) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
    own = [found[workload, precision] for precision in PRECISIONS]
    axes.bar([-0.2, 0.8, 1.8], [max(row["peers"]) for row in own], 0.4, color="#9aa097", label="llama.cpp's best")
    ours = axes.bar([0.2, 1.2, 2.2], [row["saguaro"] for row in own], 0.4, color="#2f8a48", label="Saguaro")
    axes.bar_label(ours, [f"{row['ratio'][0]:.1f}x" for row in own])
    axes.set_xticks(range(3), PRECISIONS.values())
    axes.set(title=title, ylabel="tokens/s")
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
figure.axes[0].legend(frameon=False, loc="upper left")
figure.savefig(sys.argv[2])
