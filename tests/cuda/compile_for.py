"""Compiles each kernel as a real model launches it, with no GPU. The argument is the architecture, such as 90."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from saguaro.kv.batch import Batch, Span
from saguaro.ops.backend import Draws
from saguaro.ops.blocks import Blocks, Encoding
from saguaro.ops.cuda.backend import CudaBackend
from saguaro.ops.quantize import quantize
from saguaro.ops.rules import SILU, Attending, KvShape

# The least that a program may use on any card from sm_80 on.
SHARED_BYTES = 99 << 10
seen = set()


def compile_instead(kernel, *arguments, grid, warmup, **options):
    given = list(zip(kernel.params, arguments, strict=True))
    constants = {one.name: value for one, value in given if one.is_constexpr}
    signature = {one.name: "constexpr" if one.is_constexpr else mangle_type(value) for one, value in given}
    aligned = {(one.num,): [["tt.divisibility", 16]] for one, value in given if isinstance(value, torch.Tensor)}
    if (key := repr((kernel.__name__, signature, constants))) not in seen:
        seen.add(key)
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
        assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES, key
        print(kernel.__name__)


JITFunction.run = compile_instead
backend = CudaBackend("cpu")
plain = quantize(torch.ones(64, 5120), 8)
nibbles = Blocks.of(Encoding(bits=4, has_offset=True), plain.codes & 15, [plain.scales, plain.scales])
for dtype, kv_dtype, count in ((torch.bfloat16, "float16", 1), (torch.float32, "float32", 17)):
    table, weight = backend.matrix(torch.ones(4, 10240, dtype=dtype)), torch.ones(10240)
    cache = backend.kv_cache(KvShape(8, 128), 32, kv_dtype)
    matrices = [backend.matrix(plain), backend.matrix(nibbles, torch.ones(64))]

    def forward(ops, table=table, weight=weight, cache=cache, matrices=matrices, count=count):
        x = ops.embed(table)
        qkv = ops.norm(ops.add(x, ops.norm(x, weight, 1e-6)), weight, 1e-6)
        for matrix in matrices:
            ops.linear(ops.gate(qkv, SILU), matrix)
        norm = weight if count == 1 else None
        return ops.attention(
            qkv, ops.rotary(torch.ones(64), 1.0), cache, Attending(64, 0.1, query_norm=norm, key_norm=norm, eps=1e-6)
        )

    backend.compile(forward)(Batch.of([Span([0] * count, 0, [0, 1], 1)], 16))
backend.draw(torch.ones(1, 151936), Draws.greedy(1), 2)
