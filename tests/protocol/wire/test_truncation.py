"""Cutting an encoder's inputs, against the `tokenizers` library."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.encoder_info import EncoderInfo
from tests.support import MINILM, model_folder

TEXT = st.lists(st.sampled_from(["cat", "dog", "unaffable", "[CLS]", "é", "1", " "]), min_size=1, max_size=14)


@pytest.fixture(scope="module", params=["bert", "roberta", "plain"])
def pair(request):
    library = tokenizers.Tokenizer.from_file(str(model_folder(MINILM) / "tokenizer.json"))
    library.no_padding()
    if request.param == "roberta":
        library.post_processor = tokenizers.processors.RobertaProcessing(("[SEP]", 102), ("[CLS]", 101))
    elif request.param == "plain":
        library.post_processor = tokenizers.processors.ByteLevel()
    return library, Tokenizer(library.to_str().encode())


@given(st.lists(TEXT.map(" ".join), min_size=1, max_size=2), st.integers(6, 16), st.sampled_from(["left", "right"]))
def test_inputs_are_cut_as_the_library_cuts_them(pair, texts, limit, side):
    library, ours = pair
    library.no_truncation()
    if not (whole := library.encode(*texts).ids):
        return
    library.enable_truncation(limit, direction=side)
    expected = library.encode(*texts)
    info = EncoderInfo(kind="embedding", width=1, max_model_len=limit, vocab_size=ours.vocab_size)
    each, is_cut = info.tokenize(ours, texts[0] if len(texts) == 1 else tuple(texts), "inputs", side)
    assert (each.ids, each.type_ids, is_cut) == (expected.ids, expected.type_ids, len(whole) > limit)
