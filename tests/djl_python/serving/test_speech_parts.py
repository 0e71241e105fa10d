"""Decoding audio, and the steps of a transcription that have a plain reference."""

import sys
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.serving.loading import load_tokenizer
from djl_python.serving.speech.audio import decode_audio
from djl_python.serving.speech.features import log_mel
from djl_python.serving.speech.tokens import SpeechTokens
from djl_python.serving.speech.words import warp
from protocol.errors import InvalidRequest
from tests.media_host import MediaHost
from tests.sounds import encoded, speech, tone, wav
from tests.support import WHISPER, model_folder

FORMATS = {"flac": "flac", "mp3": "libmp3lame", "mp4": "aac", "ipod": "aac", "mpeg": "mp2", "ogg": "libopus"}
FORMATS |= {"wav": "pcm_f32le", "webm": "libopus"}


@pytest.mark.parametrize("container", FORMATS)
def test_each_format_is_read_by_its_content(container):
    samples = decode_audio("file", encoded(tone(2), container, FORMATS[container]), 16_000, 3)
    assert len(samples) == pytest.approx(32_000, abs=800)
    assert np.fft.rfftfreq(16_000, 1 / 16_000)[abs(np.fft.rfft(samples[8000:24_000])).argmax()] == 440


def test_length_is_limited_before_memory_is_taken():
    silence, slow = encoded(np.zeros(16_000 * 1000, np.int16), "flac", "flac", 16_000, "mono"), wav(tone(1), rate=1)
    tracemalloc.start()
    for data in (silence, slow, wav(tone(11))):
        with pytest.raises(InvalidRequest, match=r"more than 10 s of audio \(option\.max_audio_seconds"):
            decode_audio("file", data, 16_000, 10)
    assert tracemalloc.get_traced_memory()[1] < 5e6
    tracemalloc.stop()


def test_bad_audio_is_named_and_nothing_else_is_opened(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(wav(tone()))
    floats = bytearray(encoded(tone(), "wav", "pcm_f32le"))
    floats[-4000:] = np.full(1000, np.nan, np.float32).tobytes()
    with MediaHost({"a.wav": wav(tone())}) as host:
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{host.url('a.wav')}\n#EXT-X-ENDLIST\n"
        lists = playlist.encode(), f"ffconcat version 1.0\nfile {path}\n".encode()
        for data in (b"", b"words", wav(tone(0)), bytes(floats), encoded(tone(), "mp4", "aac")[:500], *lists):
            with pytest.raises(InvalidRequest, match="file: the audio is empty or damaged"):
                decode_audio("file", data, 16_000, 10)
        assert not host.asked


def test_without_the_extra_only_plain_wav_is_read(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    assert np.array_equal(decode_audio("file", wav(tone()), 16_000, 10), tone() / 2**15)
    with pytest.raises(InvalidRequest, match="audio extra: pip install av"):
        decode_audio("file", wav(tone(), 8000), 16_000, 10)


@pytest.mark.parametrize(("name", "bins"), [("short", 80), ("long", 128)])
def test_features_are_those_of_transformers(name, bins):
    samples, whole = speech(name) / np.float32(2**15), {"truncation": False, "padding": "longest"}
    theirs = transformers.WhisperFeatureExtractor(bins)(
        samples, sampling_rate=16_000, **whole if name == "long" else {}
    )
    assert np.allclose(log_mel(samples, bins, 3000).T, theirs.input_features[0], atol=2e-4)


@pytest.fixture(scope="module")
def tokens():
    return SpeechTokens(Checkpoint(folder := model_folder(WHISPER)), load_tokenizer(folder, False))


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_timestamps_follow_transformers_rules_and_settled_text_stays(tokens, seed):
    config = transformers.GenerationConfig.from_pretrained(model_folder(WHISPER))
    rule, rng, answer = transformers.WhisperTimeStampLogitsProcessor(config, 0), np.random.default_rng(seed), []
    for _ in range(12):
        logits = rng.normal(size=51865).astype(np.float32)
        logits[tokens.first_time :] -= np.arange(1501) / 50 + rng.choice([-2, 2])
        tokens.suppress(logits, answer)
        theirs = rule(torch.tensor([answer], dtype=torch.long), torch.tensor(logits)[None])[0]
        tokens.order_times(logits, answer)
        assert np.array_equal(logits, theirs)
        answer.append(int(logits.argmax()))
    kept = [token for segment in tokens.split(answer, 3000)[0] for token in segment.tokens]
    for length in range(len(answer) + 1):
        settled = tokens.count_settled(answer[:length])
        assert answer[:settled] == kept[:settled]


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(1, 30), st.integers(0, 99))
def test_warping_finds_the_plain_algorithms_path(rows, columns, seed):
    costs = np.random.default_rng(seed).normal(size=(rows, columns))
    path_rows, path_columns = _dynamic_time_warping(costs)
    assert warp(costs).tolist() == [path_columns[path_rows == row][0] for row in range(rows)]
