"""Whichever of a folder's files has the say, the ids are those of transformers' AutoTokenizer."""

import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
import transformers

from djl_python.serving.loading import brings_tokenizer, load_tokenizer, read_chat_template
from frontend.tokenizer_pool.tokenizer_set import AdapterTokenizer, TokenizerSet
from protocol.config.settings import Options
from protocol.errors import LoadError
from tests.support import ROOT

CORPUS = (ROOT / "benchmarks" / "paragraphs.txt").read_text().splitlines()
TEXTS = "The Cat sat.", " a  b\n", "<s>one</s> two<|end|>three <extra> <|turn|>", "Café 12345 你好 🦉", ""
OWN_CLASS = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
LOWERS = """
import tokenizers, transformers

class Own(transformers.TokenizersBackend):
    def __init__(self, **given):
        print("as some do")
        super().__init__(**given)
        self.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
"""
RESPELLS = """
import transformers

class Own(transformers.TokenizersBackend):
    def _encode_plus(self, text, **given):
        return super()._encode_plus(text.replace("colour", "color"), **given)
"""
thorough = pytest.mark.thorough


def byte_level():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(CORPUS, 400, special_tokens=["<|end|>", "<s>", "</s>"], show_progress=False)
    return backend


def as_json(folder):
    byte_level().save(str(folder / "tokenizer.json"))


def as_merges(folder):
    byte_level().save_model(str(folder))


def as_word_pieces(folder):
    backend = tokenizers.BertWordPieceTokenizer(lowercase=False)
    backend.train_from_iterator(CORPUS, 400, show_progress=False)
    backend.save(str(folder / "tokenizer.json"))


def as_sentencepiece(folder):
    settings = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=(model := io.BytesIO()), **settings
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def as_converted_sentencepiece(folder):
    as_sentencepiece(folder)
    transformers.LlamaTokenizer.from_pretrained(folder).backend_tokenizer.save(str(folder / "tokenizer.json"))


def write(folder, vocabulary=as_json, model_type="llama", **files):
    vocabulary(folder)
    for name, content in ({"config": {"model_type": model_type}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def assert_same_ids(ours, folder, **given):
    theirs = transformers.AutoTokenizer.from_pretrained(folder, **given)
    for adds in (True, False):
        assert [ours.encode(text, adds) for text in TEXTS] == [
            theirs(text, add_special_tokens=adds)["input_ids"] for text in TEXTS
        ]


def config(**settings):
    return {"tokenizer_config": settings}


ADDED = {"400": {"content": "<extra>", "lstrip": True, "special": False}}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
FOLDERS = {
    "a class, a prefix space and added tokens": {
        "model_type": "gpt2",
        **config(tokenizer_class="GPT2Tokenizer", add_prefix_space=True, added_tokens_decoder=ADDED),
    },
    "the older files, and special tokens that are split": {
        "added_tokens": {"<extra>": 400},
        "special_tokens_map": {"eos_token": "<|turn|>"},
        **config(split_special_tokens=True),
    },
    "only sentencepiece": {"vocabulary": as_sentencepiece, **config(add_bos_token=True, add_eos_token=True, **LLAMA)},
}
MORE_FOLDERS = {
    "the model's type": {"model_type": "qwen2"},
    "merges": {"vocabulary": as_merges, "model_type": "gpt2", **config(add_bos_token=True, bos_token="<s>")},
    "lower case": {"vocabulary": as_word_pieces, "model_type": "bert", **config(do_lower_case=True)},
    "legacy": {"vocabulary": as_converted_sentencepiece, **config(legacy=True, **LLAMA)},
    "no prefix space": {"vocabulary": as_converted_sentencepiece, **config(add_prefix_space=False, **LLAMA)},
    "a BOS beside tokenizer.json": config(add_bos_token=True, bos_token="<s>"),
    "code llama": {"vocabulary": as_sentencepiece, **config(tokenizer_class="CodeLlamaTokenizer")},
}


@pytest.mark.parametrize("name", [*FOLDERS, *(pytest.param(name, marks=thorough) for name in MORE_FOLDERS)])
def test_a_model_and_an_adapter_get_the_ids_of_auto_tokenizer(tmp_path, name):
    write(tmp_path, **(FOLDERS | MORE_FOLDERS)[name])
    assert_same_ids(ours := load_tokenizer(tmp_path, False), tmp_path)
    in_frontend = TokenizerSet(byte_level().to_str().encode(), 1)
    differs = name != "a BOS beside tokenizer.json"  # transformers lets that file alone say whether there is one
    assert (brings_tokenizer(tmp_path, in_frontend.base), brings_tokenizer(tmp_path, ours)) == (differs, False)
    assert_same_ids(in_frontend.of(AdapterTokenizer("own", tmp_path)), tmp_path)


def test_a_class_from_the_folder_counts_if_it_is_trusted(tmp_path):
    (write(tmp_path, **config(**OWN_CLASS)) / "own.py").write_text(LOWERS)
    ours = load_tokenizer(tmp_path, True)
    assert ours.encode("The Cat") == ours.encode("the cat")
    assert_same_ids(ours, tmp_path, trust_remote_code=True)

    assert not brings_tokenizer(tmp_path, ours)  # as an adapter's copy
    as_word_pieces(tmp_path)
    with pytest.raises(LoadError, match="an adapter's code is never run"):
        brings_tokenizer(tmp_path, ours)


@thorough
def test_a_class_that_is_not_trusted_is_not_run(tmp_path, caplog):
    (write(tmp_path, model_type="gpt2", **config(**OWN_CLASS)) / "own.py").write_text("raise SystemExit(1)")
    assert_same_ids(load_tokenizer(tmp_path, False), tmp_path, trust_remote_code=False)
    assert "without its class own.Own (option.trust_remote_code)" in caplog.text
    with pytest.raises(LoadError, match=r"needs option\.trust_remote_code"):
        load_tokenizer(write(tmp_path, model_type="unheard_of"), False)


def test_a_class_that_encodes_in_python_is_refused(tmp_path):
    with pytest.raises(LoadError, match="ByT5Tokenizer encodes text in Python"):
        load_tokenizer(write(tmp_path, model_type="t5", **config(tokenizer_class="ByT5Tokenizer")), False)


@thorough
def test_a_trusted_class_that_overrides_encoding_is_refused(tmp_path):
    (write(tmp_path, **config(**OWN_CLASS)) / "own.py").write_text(RESPELLS)
    with pytest.raises(LoadError, match="Own encodes text in Python"):
        load_tokenizer(tmp_path, True)


@thorough
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"vocabulary": lambda _: None, "model_type": "gpt2"}, "no other vocabulary file"),
        ({"tokenizer": {"model": 1}}, "Cannot load the tokenizer"),
        ({"tokenizer_config": []}, "tokenizer_config.json is not a JSON object"),
    ],
)
def test_a_folder_with_no_usable_tokenizer_is_refused(tmp_path, files, cause):
    with pytest.raises(LoadError, match=cause):
        load_tokenizer(write(tmp_path, **files), False)


def test_the_conversion_is_cached_and_a_damaged_entry_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLSERVE_CACHE_DIR", str(tmp_path / "cache"))
    expected = load_tokenizer(write(tmp_path), False).definition
    (entry,) = tmp_path.glob("cache/tokenizers/*")
    warm_start = f"""if True:
        import pathlib, subprocess, sys
        from djl_python.serving.loading import load_tokenizer
        del subprocess.run
        sys.stdout.buffer.write(load_tokenizer(pathlib.Path({str(tmp_path)!r}), False).definition)
        assert not {{"torch", "transformers"}} & sys.modules.keys()
    """
    assert subprocess.check_output([sys.executable, "-c", warm_start], cwd=ROOT) == expected
    entry.write_bytes(entry.read_bytes().replace(b"<|end|>", b"<|dne|>"))
    assert load_tokenizer(tmp_path, False).definition == expected


@pytest.mark.parametrize(("more", "eos"), [({}, "</s>"), ({"added_tokens_decoder": {}}, "<|end|>")])
def test_a_template_gets_the_special_tokens_of_the_file_that_transformers_prefers(tmp_path, more, eos):
    write(tmp_path, special_tokens_map={"eos_token": "</s>"}, **config(eos_token="<|end|>", **more))
    assert read_chat_template(tmp_path, Options()).special_tokens["eos_token"] == eos
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token == eos
