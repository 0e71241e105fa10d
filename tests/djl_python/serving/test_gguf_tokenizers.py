"""A GGUF file's vocabulary gives the ids and the text that the original tokenizer does."""

import io
import random
import shutil

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.serving.loading import load_tokenizer, read_chat_template
from protocol.config.settings import Options
from protocol.errors import LoadError
from protocol.tokenizer.tokenizer import Tokenizer
from tests import gguf_files
from tests.djl_python.engine.divergence import reference_prose
from tests.djl_python.engine.weights.gguf.models import tiny_model
from tests.support import GPT2, GRANITE, GRANITE_EXPERTS, SMOL, SMOL_3B, model_folder

PIECES = [*"  \n\t\r.,'-/_(){}", "  ", "\n\n", "'s", "'LL", "1", "2025", "3.14159", "the", "The", "HTTPServer", "naïve"]
PIECES += ["cafe\u0301", "Привет", "你好世界", "こんにちは", "🦉", "\u00a0", "\x00", "٣٤", "½", " Việt", "def f(x):"]


def texts(*special):
    rng, prose = random.Random(0), reference_prose()
    mixed = ("".join(rng.choices([*PIECES, *special], k=rng.randint(1, 12))) for _ in range(1000))
    return ["", *mixed, *(prose[start : start + 500] for start in range(0, 30_000, 500))]


def folder_with(tmp_path, keys, name="llama"):
    path = gguf_files.write(tmp_path / "model.gguf", *gguf_files.convert(tiny_model(name)), more=keys)
    return model_folder(str(path))


def read(folder):
    return Tokenizer((folder / "tokenizer.json").read_bytes())


@pytest.mark.parametrize(
    ("model", "pre"),
    [(SMOL, "smollm"), (GPT2, "gpt-2")]
    + [
        pytest.param(*each, marks=pytest.mark.thorough)
        for each in ((GRANITE, "dbrx"), (GRANITE_EXPERTS, "refact"), (SMOL_3B, "smaug-bpe"))
    ],
)
def test_byte_level_bpe(tmp_path, model, pre):
    original = read(source := model_folder(model))
    keys = gguf_files.text_keys(source, pre, original.vocab_size + 9)
    folder = folder_with(tmp_path, keys, "granitemoe" if model == GRANITE_EXPERTS else "llama")
    ours = read(folder)
    assert (ours.vocabulary(), ours.special_ids) == (original.vocabulary(), original.special_ids)
    for text in texts(*map(original.name_of, sorted(original.special_ids)[:3])):
        assert ours.encode(text) == (ids := original.encode(text))
        assert ours.decode(ids) == original.decode(ids)
    templates = [read_chat_template(each, Options()) for each in (folder, source)]
    assert templates[0].source == templates[1].source


@pytest.fixture(scope="module", params=[True, False], ids=["Llama's", "Gemma's"])
def trained(request):
    """Gemma's has no space before the text, and has tokens that are never merged."""
    settings = {"model_type": "bpe", "vocab_size": 900, "byte_fallback": True, "normalization_rule_name": "identity"}
    settings |= {"remove_extra_whitespaces": False, "add_dummy_prefix": request.param, "split_digits": True}
    settings |= {"user_defined_symbols": [] if request.param else ["\n", "\n\n", "▁▁", "<b>"], "minloglevel": 2}
    lines, model = iter(reference_prose().splitlines()[:400]), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **settings)
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = ModelProto.FromString(model.getvalue()).pieces
    keys = {"model": "llama", "scores": [each.score for each in pieces], "token_type": [each.type for each in pieces]}
    keys["tokens"] = [each.piece.replace("▁", " ") if each.type == 4 else each.piece for each in pieces]
    keys |= {"add_space_prefix": request.param, "bos_token_id": 1, "eos_token_id": 2}
    return original, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def test_sentencepiece(tmp_path, trained):
    original, keys = trained
    ours = read(folder_with(tmp_path, keys))
    for text in texts("<b>"):
        assert ours.encode(text) == [1, *(ids := original.encode(text))]
        assert ours.decode(ids) == text


def test_merges_over_spaces_as_in_gemma_4(tmp_path):
    keys = gguf_files.byte_vocabulary(264)
    keys["tokenizer.ggml.tokens"][260:] = "a", "b", "▁a", "▁ab"
    keys |= {"tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": ["▁ a", "▁a b"]}
    ours = load_tokenizer(folder_with(tmp_path, keys), False)
    assert ours.encode("ab ab\n</s>") == [1, 260, 261, 263, 3 + 10, 2]
    assert ours.decode([263, 13]) == " ab\n"


@pytest.mark.parametrize(("last", "ends"), [("<|im_end|>", [2, 9, 260, 261]), ("<|return|>", [2, 9, 261])])
def test_end_tokens_and_sampling_defaults(tmp_path, last, ends):
    keys = gguf_files.byte_vocabulary(262) | {"tokenizer.ggml.eot_token_id": 9}
    keys["tokenizer.ggml.tokens"][260:], keys["tokenizer.ggml.token_type"][260:] = ("<|end|>", last), (3, 3)
    folder = folder_with(tmp_path, keys | {"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    assert Checkpoint(folder).generation_config == {"temperature": 0.6, "top_k": 20, "eos_token_id": ends}
    assert read_chat_template(folder, Options()).special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}


def test_an_unknown_way_to_split_text_is_refused_unless_the_original_lies_beside(tmp_path, gpt2_folder):
    keys = gguf_files.text_keys(gpt2_folder, "novel")
    with pytest.raises(LoadError, match=r"pre='novel', is not known\. A tokenizer\.json beside"):
        folder_with(tmp_path, keys)
    shutil.copy(gpt2_folder / "tokenizer.json", tmp_path)
    assert read(folder_with(tmp_path, keys)).definition == read(gpt2_folder).definition
