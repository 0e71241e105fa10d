"""A GGUF file is untrusted. Whatever it holds, it loads or gets an error that names the cause, in bounded memory."""

import contextlib
import random
import struct
import tracemalloc

import gguf
import pytest

from djl_python.engine.errors import Unsupported
from djl_python.engine.models import gguf as models
from djl_python.engine.models.description import find_all
from djl_python.engine.models.families import describe
from djl_python.engine.models.tensor_names import rename
from djl_python.engine.weights.gguf.header import MOST_HEADER_BYTES, GgufFile
from djl_python.engine.weights.linear import Linear
from djl_python.engine.weights.packing import Packer
from djl_python.engine.weights.plans import plan
from djl_python.serving.gguf.tokenizer import Vocabulary
from protocol.config.settings import Options
from protocol.errors import LoadError
from tests import gguf_files
from tests.djl_python.engine.weights.gguf.models import tiny_model
from tests.gguf_files import Type

MEMORY = 40e6


def read(path):
    """All that a load does before it packs."""
    config, tensors = models.read_config(file := GgufFile([path])), models.read_tensors([path])
    with contextlib.suppress(ValueError):
        Vocabulary(file.metadata).definition()
    decoder, family, *_ = describe(config, Options(runner="kernels"))
    packer = Packer(rename(tensors, family.renames, decoder), print)
    for linear in find_all(Linear, decoder.layers):
        plan(linear, packer._weight, lambda *_: None)


@contextlib.contextmanager
def bounded():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MEMORY
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "sound.gguf"
    return gguf_files.write(path, *gguf_files.convert(tiny_model("llama")), lambda _: Type.Q4_0).read_bytes()


def header(keys, tensors=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor(name, kind, offset, *sizes):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>", "it is not a GGUF file"),
        (b"version https://git-lfs", "a pointer of Git LFS"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (header(2**60), "claims 1152921504606846976 keys"),
        (header(0, 2**40), "claims 1099511627776 tensors"),
        (header(1) + struct.pack("<Q", 2**63), "cut short"),
        (header(1) + text(b"a") + struct.pack("<IIQ", 9, 4, 2**40), "items in an array"),
        (header(1) + text(b"a") + struct.pack("<IIQ", 9, 9, 1), "a value has the type 9"),
        (header(1) + text(b"a") + struct.pack("<IIQQ", 9, 8, 2, 2**64 - 1), "cut short"),
        (header(1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "not a power of two"),
        (header(0, 1) + tensor(b"t", 0, 0, 1, 1, 1, 1, 1), "more than 4 axes"),
        (header(0, 1) + tensor(b"t", 0, 0, 2**31, 2**31, 2**31), "it is cut short: it has 73 bytes"),
        (header(0, 1) + tensor(b"t", 99, 0, 32), "the type 99"),
        (header(0, 1) + tensor(b"t", 12, 0, 32), "not whole blocks of Q4_K"),
        (header(0, 2) + tensor(b"t", 0, 0, 32) + tensor(b"u", 0, 32, 32) + bytes(999), "overlaps another"),
        (header(1) + text(b"split.count") + struct.pack("<IH", 2, 3), "it is part 1 of 1"),
        (header(1) + text(b"general.architecture") + struct.pack("<I", 8) + text(b"clip"), "architecture is 'clip'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_is_named(tmp_path, content, cause):
    (path := tmp_path / "bad.gguf").write_bytes(content)
    with bounded(), pytest.raises(LoadError, match=f"bad.gguf: .*{cause}"):
        read(path)


def test_a_header_has_a_limit_however_large_the_file(tmp_path):
    with (path := tmp_path / "bad.gguf").open("wb") as file:
        file.write(header(1) + struct.pack("<Q", MOST_HEADER_BYTES))
        file.truncate(2**34)
    with bounded(), pytest.raises(LoadError, match="longer than the limit of 64 MiB"):
        read(path)


def test_a_file_that_is_cut_anywhere(tmp_path, sound):
    for size in [*range(4, 9000, 37), *range(9000, len(sound) - 32, 9973)]:
        (path := tmp_path / "cut.gguf").write_bytes(sound[:size])
        with pytest.raises(LoadError, match="cut short"):
            read(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"block_count": 2**31}, r"llama\.block_count is 2147483648"),
        ({"block_count": 3}, r"layers\.2\.self_attn\.q_proj\.weight"),
        ({"attention.head_count": 2**20}, "claims 1048576 heads"),
        ({"attention.head_count_kv": 3}, r"attn_k\.weight has 32 rows, but its keys call for 48"),
        ({"embedding_length": "wide"}, r"llama\.embedding_length is 'wide'"),
        ({"context_length": None}, r"llama\.context_length is missing"),
        ({"rope.dimension_count": 2**25}, "RoPE that is wider than a head"),
        ({"rope.freq_base": float("nan")}, r"llama\.rope\.freq_base is nan"),
    ],
)
def test_an_absurd_key_is_named(tmp_path, change, cause):
    architecture, keys, tensors = gguf_files.convert(tiny_model("llama"))
    keys = {key: value for key, value in (keys | change).items() if value is not None}
    with bounded(), pytest.raises((LoadError, Unsupported), match=cause):
        read(gguf_files.write(tmp_path / "bad.gguf", architecture, keys, tensors))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rounds", [40, pytest.param(1000, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "name", ["llama", "qwen3_5_moe_text", "qwen3_next", "gemma4_text", "deepseek_v3", "granitemoehybrid", "bloom"]
)
def test_fuzzed_headers(tmp_path, name, rounds):
    """Most changes hit a number: a key's value or type, or a tensor's rank, size, type or offset."""
    path = gguf_files.write(tmp_path / "model.gguf", *gguf_files.convert(tiny_model(name)), lambda _: Type.Q4_0)
    reader, sound, rng, refused = gguf.GGUFReader(path), path.read_bytes(), random.Random(name), 0
    fields = [*reader.fields.values(), *(each.field for each in reader.tensors[::3])]
    places = [
        field.offset + sum(part.nbytes for part in field.parts[:index]) + 8 * rng.randrange(max(1, part.nbytes // 8))
        for field in fields
        for index, part in list(enumerate(field.parts))[2:6]
    ]
    for _ in range(rounds):
        content = bytearray(sound)
        for _ in range(rng.choice([1, 1, 2])):
            place = rng.choice(places) if rng.random() < 0.9 else rng.randrange(reader.data_offset)
            number = rng.choice([0, 1, 2, 3, 8, 9, 32, 255, 2**16, 2**25, 2**31, 2**32 - 1, content[place] + 1])
            content[place : place + 4] = struct.pack("<I", number)
        (path := tmp_path / "fuzzed.gguf").write_bytes(content)
        with bounded():
            try:
                read(path)
            except (LoadError, Unsupported):
                refused += 1
    assert rounds / 3 < refused
