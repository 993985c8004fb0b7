"""Compiles each kernel as a real model launches it, with no GPU. The argument is the architecture, such as 90."""

import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from saguaro.kv.batch import Batch, Span
from saguaro.ops.backend import Draws, Filter
from saguaro.ops.blocks import Encoding, QuantizedBlocks
from saguaro.ops.cuda.backend import CudaBackend
from saguaro.ops.quantize import quantize
from saguaro.ops.rules import SILU, Attending, DeltaRule, Expert, KvShape, Routing, StateShape

# What a program may use. Code for sm_80 also has to suit the smaller cards of sm_86 and sm_89.
SHARED_BYTES = (99 if sys.argv[1] == "80" else 227) << 10
seen = set()


def spilled_bytes(compiled):
    """Registers that do not fit go to the stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return sum(map(int, re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage).groups()))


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
        assert not (IS_MAIN_SIZE and spilled_bytes(compiled)), key
        print(kernel.__name__)


JITFunction.run = compile_instead
backend = CudaBackend("cpu")
plain = quantize(torch.ones(64, 5120), 8)
nibbles = QuantizedBlocks.of(Encoding(bits=4, has_offset=True), plain.codes & 15, [plain.scales, plain.scales])
for dtype, kv_dtype, count in (
    (torch.bfloat16, "float16", 1),
    (torch.bfloat16, "float16", 17),
    (torch.float32, "float32", 17),
):
    IS_MAIN_SIZE = dtype != torch.float32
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
IS_MAIN_SIZE = True
# The experts of Qwen3-30B-A3B, and the delta net of Qwen3.5.
wide = backend.matrix(torch.ones(4, 12352, dtype=torch.bfloat16))
mixtures = [
    [Expert((backend.matrix(convert(torch.ones(1536, 2048))),), backend.matrix(convert(torch.ones(2048, 768))))] * 8
    for convert in (torch.Tensor.bfloat16, lambda weight: quantize(weight, 4))
]
memory = backend.state_cache(StateShape(8192, 4, 32, 128, 128), 2, 16)
rule = DeltaRule(torch.ones(4 * 8192), torch.ones(32), torch.ones(32), torch.ones(128), 1e-6, 16, False)


def with_experts_and_delta_net(ops):
    x = ops.embed(wide)
    for experts in mixtures:
        ops.experts(ops.columns(x, 0, 2048), ops.columns(x, 0, 8), experts, Routing(2), SILU)
    return ops.delta_net(x, memory, rule)


backend.compile(with_experts_and_delta_net)
backend.fold([memory], 0, 5, [1, 2])
backend.cutoffs(torch.ones(1, 151936), [Filter(1.0, 5, 0.9, 0.1)])
backend.draw(torch.ones(1, 151936), Draws.greedy(1), 2)
