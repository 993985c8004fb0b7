"""A damaged GGUF file of any family either opens or is refused with a ModelError, quickly and in little memory."""

import functools
import math
import struct
from pathlib import Path
from typing import NamedTuple

import gguf
import pytest
from gguf import GGMLQuantizationType as Kind

from saguaro.checkpoints.gguf.header import read_header
from saguaro.checkpoints.sources import open_model
from saguaro.errors import ModelError
from saguaro.text.tokenizer import Tokenizer
from saguaro.text.vocabulary import read_vocabulary
from tests import tiny
from tests.families.cases import USUAL, model_of
from tests.fuzzing import bounded_memory, bounded_time, fuzz, fuzzer, with_bytes_changed
from tests.gguf_writer import write
from tests.heads.oracles import HEADS

SENTENCEPIECE = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [-0.5] * tiny.VOCAB}
ODD_NUMBERS = [0, 1, 2, 3, 5, 33, 4096, 10**6, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
ODD_SCALARS = [*ODD_NUMBERS, -1, -(2**63), 0.0, 0.5, -2.0, 1e-300, 1e300, math.nan, math.inf, True, False]
ODD_TEXTS = ["", " ", "a", "a b", "<s>", "\0", "{{", "x" * 100_000, "yarn", "llama3", "gemma4", "llama", "qwen35"]
ODD_LISTS = [[], [0], [1, 2], [2] * 5000, [0.5] * 4, [True] * 4, ["a"], [[1], [2]], [[]]]
ODD_VALUES = [*ODD_SCALARS, *ODD_TEXTS, *ODD_LISTS]
# Those that are read, though the files here lack them. {} is the architecture.
OTHER_KEYS = [
    *("general.alignment", "general.type", "general.sampling.temp", "general.sampling.top_k", "split.count"),
    *("tokenizer.chat_template.tool_use", "tokenizer.ggml.add_space_prefix", "tokenizer.ggml.eot_token_id"),
    *("{}.nextn_predict_layers", "{}.attention.causal", "{}.attention.sliding_window", "{}.expert_count"),
    *("{}.rope.dimension_count", "{}.rope.scaling.type", "{}.rope.scaling.factor", "{}.expert_weights_scale"),
    *("{}.rope.scaling.yarn_attn_factor", "{}.rope.scaling.yarn_beta_fast", "{}.final_logit_softcapping"),
]
OTHER_TENSORS = ["rope_freqs.weight", "output.weight", "blk.0.attn_q.bias", "blk.x.nextn.eh_proj.weight"]


class Row(NamedTuple):
    """Of the table of tensors."""

    name: str
    sizes: list
    kind: int
    offset: int


class File(NamedTuple):
    metadata: dict
    table: list
    weights: bytes

    @staticmethod
    def read(path):
        reader = gguf.GGUFReader(path)
        start = reader.data_offset
        table = [Row(one.name, one.shape.tolist(), one.tensor_type, one.data_offset - start) for one in reader.tensors]
        return File(read_header(path).metadata, table, path.read_bytes()[start:])

    def header(self):
        parts = [b"GGUF", struct.pack("<IQQ", 3, len(self.table), len(self.metadata))]
        for key, value in self.metadata.items():
            parts += [packed(key), struct.pack("<I", type_of([value])), packed(value)]
        for name, sizes, kind, offset in self.table:
            parts += [packed(name), struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)]
        header = b"".join(parts)
        return header + bytes(-len(header) % 32)

    def save(self, path, header=None):
        path.unlink(missing_ok=True)
        path.write_bytes((self.header() if header is None else header) + self.weights)
        return str(path)


def type_of(values):
    """GGUF's number for the widest type of the first value's kind."""
    kind = type(values[0]) if values else str
    if kind is int:
        return 11 if min(values) < 0 else 10
    return {bool: 7, str: 8, list: 9, float: 12}[kind]


def packed(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(value.encode())) + value.encode()
    if isinstance(value, list):
        return struct.pack("<IQ", type_of(value), len(value)) + b"".join(map(packed, value))
    return struct.pack({7: "?", 10: "<Q", 11: "<q", 12: "<d"}[type_of([value])], value)


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    @functools.cache
    def file(case):
        path = tmp_path_factory.mktemp("gguf") / "m.gguf"
        return File.read(write(model_of(case), path, lambda name: Kind.Q8_0 if "ffn" in name else Kind.F16))

    return file


def with_a_setting_changed(file, rng):
    metadata = dict(file.metadata)
    key = rng.choice([*metadata, *OTHER_KEYS]).replace("{}", str(metadata.get("general.architecture")))
    old, manner = metadata.pop(key, None), rng.random()
    if isinstance(old, list) and old and manner < 0.6:
        at, alike = rng.randrange(len(old)), [value for value in ODD_VALUES if type(value) is type(old[0])]
        metadata[key] = old[:at] + rng.choice([[], [rng.choice(old)], [rng.choice(alike)]]) + old[at + 1 :]
    elif type(old) is int and manner < 0.3:
        metadata[key] = rng.choice([old // 2, old * 2, old + 1, old - 1]) % 2**64
    elif manner < 0.9:
        metadata[key] = rng.choice(ODD_VALUES)
    return file._replace(metadata=metadata)


def with_a_tensor_changed(file, rng):
    at = rng.randrange(len(file.table))
    row = file.table[at]
    changes = [
        {"name": rng.choice([*OTHER_TENSORS, rng.choice(file.table).name])},
        {"sizes": rng.choice([[], row.sizes[::-1], [*row.sizes, 1], [2**63] * 30_000])},
        {"sizes": [rng.choice([size, rng.choice(ODD_NUMBERS)]) for size in row.sizes]},
        {"kind": rng.randrange(45)},
        {"offset": rng.choice(ODD_NUMBERS)},
    ]
    changed = row._replace(**rng.choice(changes))
    rows = rng.choice([[changed], [changed], [row, changed], []])
    return file._replace(table=file.table[:at] + rows + file.table[at + 1 :])


def use(name, target=None):
    """All that a start reads, short of the weights."""
    checkpoint = open_model(name, target=target)
    checkpoint.fetch(lambda: None)
    assert checkpoint.dtype and checkpoint.sampling_defaults
    read_vocabulary(checkpoint.tokenizer_source, checkpoint.eos_ids)
    tokenizer = Tokenizer.load(checkpoint.tokenizer_source)
    tokenizer.decode(tokenizer.encode("the <s> é"))
    return checkpoint


@fuzzer
def test_fuzzed_files(file_of, tmp_path, monkeypatch):
    monkeypatch.setattr("logging.root.manager.disable", 50)
    files, path = list(map(file_of, USUAL)), tmp_path / "damaged.gguf"
    files.append(files[0]._replace(metadata=files[0].metadata | SENTENCEPIECE))
    kind, options = HEADS["mtp, in its own gguf"]
    model = Path(kind(tmp_path, **options).model)
    files.append(File.read(model.with_name("mtp-m.gguf")))
    target = functools.cache(lambda: open_model(str(model)))
    for file in files:
        use(file.save(path), target)

    def trial(rng):
        file = rng.choice(files)
        changes = rng.choices([with_a_setting_changed, with_a_tensor_changed], [3, 1], k=rng.choice([0, 1, 1, 2, 3]))
        for change in changes:
            file = change(file, rng)
        header = file.header()
        if not changes and rng.random() < 0.1:
            file, header = file._replace(weights=b""), header[: rng.randrange(len(header))]
        elif not changes:
            header = with_bytes_changed(header, rng)
        try:
            checkpoint = use(file.save(path, header), target)
        except ModelError as error:
            assert len(str(error)) < 1000
            return "refused"
        names = list(checkpoint.architecture.tensors)
        assert math.prod(checkpoint.tensor(rng.choice(names)).shape)
        return "opened"

    results = fuzz(trial, 400)
    assert min(results["opened"], results["refused"]) > 50


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 1)


DAMAGE = [
    ({"general.alignment": -32}, "alignment is no whole number above 0"),
    ({"general.alignment": "32"}, "alignment is no whole number above 0"),
    ({"general.name": nested(9)}, "truncated or damaged"),
    ({"tokenizer.ggml.tokens": 5}, "Expected `array`, got `int`"),
    ({"tokenizer.ggml.token_type": [1]}, "not one type for each token"),
    ({"tokenizer.ggml.tokens": ["x" * 4097] * tiny.VOCAB}, "a token has over 4096 characters"),
    ({"tokenizer.ggml.merges": ["the the"]}, "a merge joins or makes a token that is not in the vocabulary"),
    ({"tokenizer.ggml.model": "llama"}, "not a score for each token"),
    ({"tokenizer.ggml.bos_token_id": tiny.VOCAB}, "bos_token_id is outside the vocabulary"),
    ({"tokenizer.ggml.pre": [[1]]}, "bad setting.*pre"),
    ({"tokenizer.chat_template": ["a"]}, "a chat template is no text"),
]


@pytest.mark.parametrize(("changes", "message"), DAMAGE)
def test_a_damaged_setting_is_named(file_of, tmp_path, changes, message):
    file = file_of("mistral")
    with pytest.raises(ModelError, match=message):
        use(file._replace(metadata=file.metadata | changes).save(tmp_path / "m.gguf"))


def test_a_width_too_large_to_count(file_of, tmp_path):
    file = file_of("lfm2")
    with pytest.raises(ModelError, match="missing or bad setting"):
        use(file._replace(metadata=file.metadata | {"lfm2.embedding_length": 2**63}).save(tmp_path / "m.gguf"))


def test_a_head_whose_block_has_no_number(file_of, tmp_path):
    file = file_of("qwen3.5")
    head = file._replace(table=[Row("blk.nextn.eh_proj.weight", [1], Kind.F32, 0)])
    with pytest.raises(ModelError, match="missing or bad setting"):
        use(head.save(tmp_path / "head.gguf"), lambda: open_model(file.save(tmp_path / "m.gguf")))


@pytest.mark.parametrize(
    "start",
    [
        pytest.param(struct.pack("<QQ", 0, 1) + packed("a") + struct.pack("<IIQ", 9, 0, 1 << 30), id="array"),
        pytest.param(struct.pack("<QQ", 0, 1) + packed("a") + struct.pack("<IQ", 8, 1 << 30), id="string"),
        pytest.param(struct.pack("<QQ", 1, 0) + packed("a") + struct.pack("<I", 1 << 27), id="dimensions"),
        pytest.param(struct.pack("<QQ", 1 << 25, 0), id="tensors"),
        pytest.param(struct.pack("<QQ", 0, 1 << 26), id="keys"),
    ],
)
def test_a_damaged_count_does_not_read_the_weights_of_a_large_file(tmp_path, start):
    with open(tmp_path / "m.gguf", "wb") as file:
        file.write(b"GGUF" + struct.pack("<I", 3) + start)
        file.truncate(2 << 30)  # a hole, which takes no room on the disk
    with bounded_memory(), bounded_time(), pytest.raises(ModelError, match="truncated or damaged"):
        read_header(tmp_path / "m.gguf")
