"""Compiles each kernel and tile as real models launch them, with no GPU, and prints the names of the kernels.

The arguments are the architecture, such as 90, and `all` or `some` of the tiles.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import fields

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from saguaro.checkpoints.number_types import TYPES
from saguaro.checkpoints.quantized.module import in_groups
from saguaro.kv.batch import Batch, Span
from saguaro.ops.backend import Draws, Filter
from saguaro.ops.blocks import Encoding, QuantizedBlocks
from saguaro.ops.cuda import product, recurrence
from saguaro.ops.cuda.arithmetic import Curve
from saguaro.ops.cuda.backend import CudaBackend
from saguaro.ops.cuda.graphs import uploaded
from saguaro.ops.cuda.launcher import Features, Launcher
from saguaro.ops.cuda.ops import Model
from saguaro.ops.cuda.sampling import Sampling
from saguaro.ops.cuda.tiles import ROW_CLASSES, Shape, candidates, shared_bytes
from saguaro.ops.quantize import quantize
from saguaro.ops.rules import GELU, SILU, TANH, Attending, DeltaRule, Expert, KvShape, Routing, StateShape

ARCHITECTURE, TAKES_ALL = int(sys.argv[1]), sys.argv[2] == "all"
TARGET = GPUTarget("cuda", ARCHITECTURE, 32)
# What one program may use.
SHARED_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}[ARCHITECTURE]
# The cosine's own table for huge angles lies on the stack. It is no spill, and our angles never reach it.
STACK_BYTES = {"_rotary": 40}
FEATURES = Features(**{field.name: True for field in fields(Features)} | {"chained_launch": ARCHITECTURE >= 90})
LAUNCHER = Launcher(FEATURES)
BACKEND = CudaBackend("cpu")
seen, faults = set(), []


def stack_bytes(compiled):
    """Registers that do not fit go to the stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return sum(map(int, re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage).groups()))


def compile_instead(kernel, *arguments, grid, warmup, **given):
    """It specialises the kernel for its arguments just as a launch would."""
    compiler = make_backend(TARGET)
    bound, specialization, _ = create_function_from_signature(kernel.signature, kernel.params, compiler)(
        *arguments, **given
    )
    if (key := repr((kernel.__name__, specialization, given))) in seen:
        return
    seen.add(key)
    options, signature, constants, attributes = kernel._pack_args(compiler, given, bound, specialization, given)
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), TARGET, options.__dict__)
    shared, stack = compiled.metadata.shared, stack_bytes(compiled)
    if shared > SHARED_BYTES or stack > STACK_BYTES.get(kernel.__name__, 0):
        faults.append(f"{kernel.__name__} takes {shared} shared bytes, and {stack} of stack: {constants}")
    print(kernel.__name__, flush=True)


def run(forward, rows):
    batch = Batch.of([Span([0] * rows, 0, list(range(16)), rows)], 16)
    Model(forward, BACKEND.device).run(FEATURES, uploaded(batch, BACKEND.device))


def bfloat16(outputs, inputs):
    return BACKEND.matrix(torch.ones(outputs, inputs, dtype=torch.bfloat16))


def with_offsets(blocks):
    return QuantizedBlocks.of(Encoding(bits=4, has_offset=True), blocks.codes & 15, [blocks.scales, blocks.scales])


def published_forms():
    codes, halves = np.ones((256, 1024), np.uint8), np.ones((256, 8), np.float16)
    for bits in (4, 8):
        yield in_groups(Encoding(bits=bits, block=128, has_zero_points=True), codes, halves, codes[:, :8])
    yield in_groups(Encoding("float32", 8, 128, is_float=True), codes, halves.astype(np.float32), None)
    yield TYPES[39].blocks(np.ones((256, 32 * 17), np.uint8))
    yield TYPES[40].blocks(np.ones((256, 16 * 36), np.uint8))


def products():
    weight = torch.ones(256, 1024)
    cases = [(weight.bfloat16(), None, None), (quantize(weight, 4), None, Curve.of(SILU))]
    if TAKES_ALL:
        cases += [
            (weight.bfloat16(), None, Curve.of(SILU)),
            (quantize(weight, 8), torch.ones(256), None),
            (with_offsets(quantize(weight, 8)), None, None),
            (weight, None, None),
            *((blocks, None, None) for blocks in published_forms()),
        ]
    for stored, bias, curve in cases:
        matrix = BACKEND.matrix(stored, bias)
        x = torch.ones(3, 1024, dtype=matrix.input_dtype(torch.bfloat16))
        shape = Shape.of(matrix, x.dtype, curve)
        for rows in ROW_CLASSES if TAKES_ALL else ROW_CLASSES[::2]:
            for tile in candidates(shape, rows)[: None if TAKES_ALL else 1]:
                if shared_bytes(tile, shape) <= SHARED_BYTES:  # the tuner tries no others
                    product.multiply(LAUNCHER, x, matrix, curve, tile)


def attention(heads, kv_heads, dim, row_counts, kv_dtype="float16", **switches):
    rule = Attending(heads, 0.1, **switches)
    table = bfloat16(4, (heads + 2 * kv_heads) * dim)
    cache = BACKEND.kv_cache(KvShape(kv_heads, dim), 256, kv_dtype)
    for rows in row_counts:
        run(lambda ops: ops.attention(ops.embed(table), ops.rotary(torch.ones(dim // 2), 1.0), cache, rule), rows)


def norms(width):
    table, weight, matrix = bfloat16(4, width), torch.ones(width), bfloat16(256, width)

    def forward(ops):
        x = ops.embed(table)
        logits = ops.linear(ops.norm(ops.add(x, ops.norm(x, weight, 1e-6)), weight, 1e-6), matrix)
        return ops.gate(ops.activate(logits, TANH), GELU)

    run(forward, 1)


def experts(convert, rows):
    """In the shape of Qwen3-30B-A3B's."""
    expert = Expert((BACKEND.matrix(convert(torch.ones(1536, 2048))),), BACKEND.matrix(convert(torch.ones(2048, 768))))
    mixture, table = [expert] * 128, bfloat16(4, 2048)

    def forward(ops):
        x = ops.embed(table)
        return ops.experts(x, ops.columns(x, 0, 128), mixture, Routing(16), SILU)

    run(forward, rows)


def delta_net():
    """In the shape of Qwen3.5's."""
    table, memory = bfloat16(4, 12352), BACKEND.state_cache(StateShape(8192, 4, 32, 128, 128), 2, 16)
    rule = DeltaRule(torch.ones(4 * 8192), torch.ones(32), torch.ones(32), torch.ones(128), 1e-6, 16, False)
    run(lambda ops: ops.delta_net(ops.embed(table), memory, rule), 1)
    recurrence.fold(LAUNCHER, [memory], 0, 5, [1, 2])


def sampling():
    own, logits = Sampling(LAUNCHER, BACKEND.device), torch.ones(1, 151936)
    own.floors(logits, [Filter(1.0, 5, 0.9, 0.1)])
    own.rank(logits, Draws.greedy(1), 2)


JITFunction.run = compile_instead
products()
attention(32, 8, 128, [1, 200], query_norm=torch.ones(128), key_norm=torch.ones(128))  # Qwen3
norms(4096)
experts(torch.Tensor.bfloat16, 1)
delta_net()
sampling()
if TAKES_ALL:
    attention(32, 8, 128, [8, 16], growth=0.1, growth_period=8192)  # Ministral 3
    attention(64, 8, 64, [1, 200], window=128, sinks=torch.ones(64))  # gpt-oss
    attention(8, 4, 256, [1, 200], window=1024)  # Gemma 3
    attention(16, 2, 512, [1, 200], value_norm=torch.ones(512))  # Gemma 4
    attention(32, 8, 128, [16], block=16)  # DFlash
    attention(32, 8, 128, [1, 16, 200], "int8")
    attention(8, 4, 256, [1, 200], "int8", window=1024)
    norms(8192)
    experts(torch.Tensor.bfloat16, 200)
    for rows in (1, 200):
        experts(lambda weight: quantize(weight, 4), rows)
    quantized_table = BACKEND.matrix(quantize(torch.ones(4, 1024), 4))
    run(lambda ops: ops.embed(quantized_table), 1)
sys.exit("\n".join(faults) or None)
