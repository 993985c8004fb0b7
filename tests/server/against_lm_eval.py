"""lm-eval's scores through the server against those of its transformers back end: URL MODEL. See check-clients."""

import json
import math
import sys
from pathlib import Path

import lm_eval

url, model = sys.argv[1:]
sums = [(3 + index * 7 % 11, 2 + index * 5 % 9) for index in range(24)]
rows = [
    {"text": f"{a} + {b} =", "answer": str(a + b), "choices": [str(a + b + d) for d in (0, 1, -2)]} for a, b in sums
]
Path("sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
common = {
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "sums.jsonl"}},
    "test_split": "test",
    "description": "1 + 1 = 2\n10 + 4 = 14\n",
    "doc_to_text": "text",
}
likelihood = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0}
generative = {
    "output_type": "generate_until",
    "doc_to_target": " {{answer}}",
    "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
}


def evaluate(kind, arguments):
    tasks = [common | likelihood | {"task": "pick"}, common | generative | {"task": "write"}]
    report = lm_eval.simple_evaluate(kind, arguments, tasks, device="cpu", batch_size=4, bootstrap_iters=0)
    scores = {
        (task, name): x for task, own in report["results"].items() for name, x in own.items() if name.endswith(",none")
    }
    return scores, *(
        [reply for sample in report["samples"][task] for reply in sample["filtered_resps"]]
        for task in ("pick", "write")
    )


ours = evaluate("local-completions", f"model={model},base_url={url}/v1/completions")
theirs = evaluate("hf", f"pretrained={model},dtype=float32")
print("server:", ours[0], "\ntransformers:", theirs[0])
assert (ours[0], ours[2]) == (theirs[0], theirs[2])
assert all(math.isclose(a[0], b[0], abs_tol=1e-3) and a[1] == b[1] for a, b in zip(ours[1], theirs[1], strict=True))
