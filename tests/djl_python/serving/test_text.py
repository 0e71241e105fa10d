"""Detokenising and stop strings."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders

from djl_python.engine.sampler import SampledToken
from djl_python.serving.text.detokenizer import StopStrings
from djl_python.serving.text.output_processor import OutputProcessor
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import GenerationRequest

CAT = 3797


@pytest.fixture(scope="module")
def byte_level(gpt2_folder):
    return Tokenizer((gpt2_folder / "tokenizer.json").read_bytes())


@pytest.fixture(scope="module")
def sentencepiece():
    """Like Llama 2's: it strips one leading space, and spells unknown characters in bytes."""
    pieces = ["<s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    backend = tokenizers.Tokenizer(model)
    backend.add_special_tokens(["<s>"])
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return Tokenizer(backend.to_str().encode())


def transcribe(tokenizer, prompt_ids, ids, ending="length", **fields):
    processor = OutputProcessor(tokenizer, GenerationRequest(prompt_ids=prompt_ids, max_new_tokens=99, **fields), 0)
    events = []
    for count, token in enumerate(ids, start=1):
        events.append(processor.answer_event(SampledToken(token, -1.0, []), ending if count == len(ids) else None))
        if events[-1].finish_reason:
            break
    return [event.text for event in events], events[-1].finish_reason


def test_characters_that_span_tokens(byte_level):
    ids = [482, 12520, 99, 231, 16268, 105, 109]
    assert transcribe(byte_level, [CAT], ids) == (["ok", " ", "", "🦉", " ", "", "鬱"], "length")
    assert transcribe(byte_level, [CAT], ids[:3]) == (["ok", " ", "\ufffd"], "length")


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_prompt_and_answer_join_to_the_whole_text(kind, request):
    tokenizer = request.getfixturevalue(kind)
    texts = st.text("ab é鬱🦉\n\ufffd", min_size=1, max_size=12)

    @given(texts, texts)
    def check(prompt, answer):
        prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(answer)
        pieces, _ = transcribe(tokenizer, prompt_ids, ids)
        assert tokenizer.decode(prompt_ids) + "".join(pieces) == tokenizer.decode(prompt_ids + ids)

    check()


@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 50255), min_size=1, max_size=20))
def test_any_ids_join_to_their_decoding(byte_level, ids):
    assert "".join(transcribe(byte_level, [CAT], ids)[0]) == byte_level.decode(ids)


def test_a_leading_space_survives_a_skipped_special_token(sentencepiece):
    start, a, space_b = 0, 2, 5
    assert transcribe(sentencepiece, [a, start], [space_b, start, space_b])[0] == [" b", "", " b"]
    assert transcribe(sentencepiece, [a], [start, space_b], skip_special_tokens=False)[0] == ["<s>", " b"]


def test_a_stop_string_across_tokens(byte_level):
    stop = {"stop_strings": [" cat cat cat"]}
    assert transcribe(byte_level, [CAT], [CAT] * 8, **stop) == (["", "", ""], "stop_sequence")
    assert transcribe(byte_level, [CAT], [CAT] * 2, **stop) == (["", " cat cat"], "length")


def test_min_new_tokens_defers_stop_strings(byte_level):
    pieces, reason = transcribe(byte_level, [CAT], [CAT] * 8, stop_strings=["at"], min_new_tokens=3)
    assert (pieces, reason) == ([" cat", " cat", " c"], "stop_sequence")


def test_a_stop_id_has_text_only_on_request(byte_level):
    assert transcribe(byte_level, [CAT], [CAT], "stop_sequence")[0] == [""]
    assert transcribe(byte_level, [CAT], [CAT], "stop_sequence", keep_stop_string=True)[0] == [" cat"]


@given(
    st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3), st.booleans()
)
def test_stop_strings_do_not_depend_on_how_text_is_cut(pieces, stops, keep):
    whole = expected = "".join(pieces)
    for end in range(len(whole) + 1):
        if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if keep else end - max(lengths)]
            break

    matcher, sent = StopStrings(stops, keep), ""
    for piece in pieces:
        text, has_stopped = matcher.push(piece)
        sent += text
        if has_stopped:
            break
    assert sent + matcher.flush() == expected


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_bytes_that_make_no_character_are_not_decoded_again_and_again(kind, request, monkeypatch):
    tokenizer = request.getfixturevalue(kind)
    owl = tokenizer.encode("🦉")
    decode, lengths = tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    for count in range(250, 300):
        ids = owl[:1] * count + owl + tokenizer.encode("a")
        assert "".join(transcribe(tokenizer, tokenizer.encode("b"), ids)[0]) == decode(ids)
    assert max(lengths) < 100
