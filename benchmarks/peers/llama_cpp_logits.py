"""Saves llama.cpp's logits for some token ids: GGUF OUT.npy ID ID ... It runs under llama-cpp-python's interpreter."""

import os
import sys

import llama_cpp
import numpy as np

gguf, out, *tokens = sys.argv[1:]
threads = {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count()}
model = llama_cpp.Llama(gguf, n_ctx=len(tokens) + 8, logits_all=True, verbose=False, **threads)
model.eval([int(token) for token in tokens])
np.save(out, model.scores[: len(tokens)])
