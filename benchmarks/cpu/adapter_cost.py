"""Decoding with a LoRA adapter of rank 16 on every projection, against the base alone."""

import argparse
import json
import tempfile
from dataclasses import replace
from statistics import median

import peft
import torch
import transformers

from saguaro import LLM, SamplingParams

PLAIN = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)


def write_adapter(base: str, folder: str) -> None:
    """With random weights. Only the base's config is read."""
    with torch.device("meta"):
        shape = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(base))
        model = peft.get_peft_model(shape, peft.LoraConfig(r=16, target_modules="all-linear"))
    tensors = {name: 0.01 * torch.randn(own.shape) for name, own in model.state_dict().items() if "lora_" in name}
    model.save_pretrained(folder, state_dict=tensors, save_embedding_layers=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", help="in safetensors")
    parser.add_argument("copies", nargs="*", help="the same model in other forms, such as GGUF")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(options.base, folder)
        for model in (options.base, *options.copies):
            with LLM(model, mode="ar", lora_modules={"own": folder}) as llm:
                turns = [
                    [
                        llm.generate("Once", replace(PLAIN, lora_name=name))[0].stats.tokens_per_second
                        for name in (None, "own")
                    ]
                    for _ in range(9)
                ]
            base, adapted = (median(speeds) for speeds in zip(*turns[1:], strict=True))
            figures = {"base": round(base, 1), "adapted": round(adapted, 1), "ratio": round(adapted / base, 3)}
            print(json.dumps({"model": model, **figures}), flush=True)


if __name__ == "__main__":
    main()
