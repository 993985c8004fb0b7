"""Quantised matrices on disk, packed for the CPU kernels, so that a second start only reads them.

A matrix is one file: a line of JSON, then its panels. One that is stale, damaged or of another
version is rebuilt. The layout is the same for every instruction set.
"""

import logging
import os
from collections.abc import Callable

import msgspec
import torch
import xxhash

from saguaro.ops.cpu import CpuBackend
from saguaro.ops.cpu_layout import Format, Packed
from saguaro.ops.quantize import Blocks
from saguaro.ops.rules import Matrix
from saguaro.storage import cache_path, write_atomically

logger = logging.getLogger(__name__)

# Raise it with any change to ops/quantize.py or ops/cpu_layout.py that changes the bytes.
VERSION = 1
_LONGEST_HEADER = 4096


class _Header(msgspec.Struct):
    version: int
    source: str
    format: Format
    panels: int
    checksum: int  # of the format and the panels


class WeightCache:
    def __init__(self, backend: CpuBackend, model: str, fingerprint: str) -> None:
        """`model` names the entries, so that changed weights replace them. `fingerprint` notices the change."""
        self._backend = backend
        self._folder = cache_path("weights", model)
        self._source = xxhash.xxh3_128_hexdigest(os.fsencode(fingerprint))
        self._writable = True

    def matrix(self, name: str, quantize: Callable[[], Blocks], bias: torch.Tensor | None) -> Matrix:
        packed = self._read(name)
        if packed is None:
            packed = self._backend.pack(quantize())
            self._write(name, packed)
        return self._backend.adopt(packed, bias)

    def _read(self, name: str) -> Packed | None:
        try:
            with open(self._folder / name, "rb") as file:
                header = msgspec.json.decode(file.readline(_LONGEST_HEADER), type=_Header)
                size = os.fstat(file.fileno()).st_size - file.tell()
                if (header.version, header.source) != (VERSION, self._source) or not 0 < header.panels <= size:
                    return None
                packed = Packed(self._backend.arena.take(header.panels, size // header.panels), header.format)
                file.readinto(packed.panels.data)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        return packed if _checksum(packed) == header.checksum else None

    def _write(self, name: str, packed: Packed) -> None:
        header = _Header(VERSION, self._source, packed.format, len(packed.panels), _checksum(packed))
        try:
            if self._writable:
                write_atomically(self._folder / name, [msgspec.json.encode(header), b"\n", packed.panels.data])
        except OSError as error:
            self._writable = False
            logger.warning("The quantised weights cannot be kept for the next start: %s", error)


def _checksum(packed: Packed) -> int:
    described = xxhash.xxh3_64_intdigest(msgspec.json.encode([packed.format, packed.panels.shape]))
    return xxhash.xxh3_64_intdigest(packed.panels.data, seed=described)
