"""Whisper through the server: it hears what a request holds, as transformers does, and opens nothing that one names."""

import base64
import functools
import json
import re

import numpy as np
import openai
import pytest
import torch
import transformers

from tests.media_host import MediaHost
from tests.sounds import SPEECH, speech, tone, wav
from tests.support import WHISPER, Server, in_parallel, model_folder, sse_events, wait_until

SOUND = wav(speech("short"))
TRANSCRIPTIONS = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def hosts():
    with MediaHost({"a.wav": SOUND}) as listed, MediaHost({"a.wav": SOUND}) as unlisted:
        yield listed, unlisted


@pytest.fixture(scope="module")
def server(hosts):
    with Server(
        WHISPER, settings={"option.allowed_media_domains": hosts[0].address, "option.max_audio_seconds": 100}
    ) as server:
        yield server


@pytest.fixture(scope="module")
def audio(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).audio


@functools.cache
def load_reference():
    folder = model_folder(WHISPER)
    return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder), transformers.AutoProcessor.from_pretrained(
        folder
    )


@functools.cache
@torch.inference_mode()
def greedy(name, prompt="", **settings):
    """Transformers' segments, each as its text, its start and its end."""
    model, processor = load_reference()
    whole = {"truncation": False, "padding": "longest"} if name == "long" else {}
    features = processor(speech(name) / np.float32(2**15), sampling_rate=16_000, return_tensors="pt", **whole)
    settings |= {"prompt_ids": processor.get_prompt_ids(prompt, "pt")} if prompt else {}
    (segments,) = model.generate(features.input_features, return_segments=True, **settings)["segments"]
    texts = (processor.decode(each["tokens"], skip_special_tokens=True) for each in segments)
    return [
        (text, round(float(each["start"]), 2), round(float(each["end"]), 2))
        for text, each in zip(texts, segments, strict=True)
    ]


def greedy_text(name, **settings):
    return "".join(text for text, *_ in greedy(name, **settings)).strip()


def post(server, sound, **fields):
    return server.http.post(TRANSCRIPTIONS, files={"file": sound}, data=fields)


def hear(server, inputs, **parameters):
    text = base64.b64encode(inputs).decode() if isinstance(inputs, bytes) else inputs
    return server.invoke({"inputs": text, "parameters": parameters})


def test_text_is_transformers_greedy_text(audio):
    reply, french = audio.transcriptions.create(model="whisper-1", file=SOUND), wav(speech("french"))
    assert (reply.text, reply.usage.seconds, "before the town" in reply.text) == (greedy_text("short"), 8, True)
    assert audio.translations.create(model=WHISPER, file=french).text == greedy_text("french", task="translate")
    hinted = audio.transcriptions.create(
        model=WHISPER, file=french, language="de", prompt="Kaffee", response_format="text"
    )
    assert hinted == greedy_text("french", language="de", prompt="Kaffee") + "\n"
    detected = audio.transcriptions.create(model=WHISPER, file=SPEECH / "french.ogg", response_format="verbose_json")
    assert detected.language == "french"


def test_long_audio_has_transformers_segments_in_every_format(server):
    sound, expected = wav(speech("long")), greedy("long", return_timestamps=True)
    forms = "verbose_json", "json", "srt", "vtt"
    verbose, plain, srt, vtt = in_parallel(lambda form: post(server, sound, response_format=form), forms)
    segments = verbose.json()["segments"]
    assert [(each["text"], each["start"]) for each in segments] == [each[:2] for each in expected]
    assert [each["end"] for each in segments] == pytest.approx([min(end, 33.16) for *_, end in expected], abs=0.015)
    assert segments[0]["seek"] == 0 < segments[-1]["seek"] == round(100 * segments[-1]["start"])
    assert plain.json()["text"] == verbose.json()["text"] == greedy_text("long", return_timestamps=True)
    cues = [
        f"00:00:{each['start']:06.3f} --> 00:00:{each['end']:06.3f}\n{each['text'].strip()}\n\n" for each in segments
    ]
    assert vtt.text == "WEBVTT\n\n" + "".join(cues)
    assert srt.text == "".join(f"{at}\n{cue.replace('.', ',', 2)}" for at, cue in enumerate(cues, 1))


def test_times_do_not_drift_and_words_have_theirs(audio):
    """The same sentence, every 12 seconds."""
    sound = wav(np.tile(np.pad(samples := speech("short"), (0, 12 * 16_000 - len(samples))), 6))
    reply = audio.transcriptions.create(
        model=WHISPER, file=sound, response_format="verbose_json", timestamp_granularities=["word"]
    )
    assert [each.word for each in reply.words] == reply.text.split()
    starts = [each.start for each in reply.words if each.word == "before"]
    assert starts[-1] > 60
    assert [start % 12 for start in starts] == pytest.approx([1.35] * len(starts), abs=0.1)


def test_a_stream_is_the_same_in_any_batch_and_outlives_its_worker(server, audio):
    events = list(audio.transcriptions.create(model=WHISPER, file=SOUND, stream=True))
    assert len(events) > 10
    assert "".join(each.delta for each in events[:-1]) == events[-1].text == greedy_text("short")

    sound = wav(np.tile(speech("long"), 2))
    verbose = post(server, sound, response_format="verbose_json").content
    assert set(in_parallel(lambda _: post(server, sound, response_format="verbose_json").content, range(2))) == {
        verbose
    }
    with server.http.stream("POST", TRANSCRIPTIONS, files={"file": sound}, data={"stream": "true"}) as reply:
        pieces = reply.iter_text()
        text = next(pieces)
        server.workers[0].kill()
        *deltas, done, end = sse_events(text + "".join(pieces))
    assert "".join(each["delta"] for each in deltas) == done["text"] == json.loads(verbose)["text"]
    assert (end, server.metric("WorkerRestarts_total")) == ("[DONE]", 1)


def test_a_client_that_leaves_frees_its_place(server):
    with server.http.stream("POST", TRANSCRIPTIONS, files={"file": SOUND}, data={"stream": "true"}) as reply:
        next(reply.iter_text())
    wait_until(lambda: hear(server, b"") and server.is_at_rest())


@pytest.mark.parametrize(
    ("sound", "fields", "error"),
    [
        (b"words", {}, "file: the audio is empty or damaged"),
        (b"", {}, "file: must be a file of audio"),
        (wav(tone(101)), {}, "file: there are more than 100 s of audio"),
        (SOUND, {"language": "klingon"}, "language: 'klingon' is none of af, am"),
        (SOUND, {"response_format": "xml"}, "response_format: "),
        (SOUND, {"temperature": "hot"}, "temperature: "),
        (SOUND, {"prompt": "<|translate|>"}, "prompt: must not spell"),
        (SOUND, {"timestamp_granularities[]": "word"}, "timestamp_granularities: needs"),
        (SOUND, {"stream": "true", "response_format": "srt"}, "stream: needs"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_request_names_its_field(server, sound, fields, error):
    body = (reply := post(server, sound, **fields)).json()["error"]
    assert (reply.status_code, body["param"], body["message"][: len(error)]) == (400, error.partition(":")[0], error)


def test_a_route_for_another_kind_of_model_says_so(server, smol):
    assert "is a speech model" in server.http.post("/v1/completions", json={"prompt": "a"}).text
    assert "needs a Whisper model" in post(smol, SOUND).text


def test_djls_routes_give_the_pipelines_reply(server, hosts):
    expected = {"text": greedy("short")[0][0]}
    assert hear(server, SOUND).json() == hear(server, hosts[0].url("a.wav")).json() == expected
    for path, headers in (("/invocations", {}), ("/", {"Content-Type": "audio/wav"})):
        assert server.http.post(path, content=SOUND, headers=headers).json() == expected
    assert server.http.post("/invocations", files={"audio": SOUND}).json() == expected
    chunks = hear(server, SOUND, return_timestamps=True, generate_kwargs={"language": "english"}).json()["chunks"]
    assert [(each["text"], each["timestamp"][0]) for each in chunks] == [
        each[:2] for each in greedy("short", return_timestamps=True)
    ]
    reply = server.http.post("/invocations", content=wav(tone(101)), headers={"Content-Type": "audio/wav"})
    assert (reply.status_code, reply.json()["error"]) == (
        424,
        "inputs: there are more than 100 s of audio (option.max_audio_seconds)",
    )


@pytest.mark.thorough
def test_other_parameters_go_to_the_pipeline_within_its_limits(server):
    assert re.match(
        " The har", hear(server, SOUND, generate_kwargs={"num_beams": 2, "max_new_tokens": 4}).json()["text"]
    )
    reply = hear(server, SOUND, chunk_length_s=1, stride_length_s=0.499)
    assert (reply.status_code, "chunks; the limit is 128 (option.max_n)" in reply.text) == (424, True)


def test_no_path_is_opened_and_no_other_host_is_asked(server, hosts, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(SOUND)
    for address in (hosts[1].url("a.wav"), str(path), path.as_uri()):
        csv = server.http.post("/invocations", content=f"inputs\n{address}", headers={"Content-Type": "text/csv"})
        plain = server.http.post("/invocations", content=address, headers={"Content-Type": "text/plain"})
        fields = [reply.json()["error"].partition(":")[0] for reply in (hear(server, address), csv, plain)]
        assert fields == ["inputs", "inputs.0", "inputs.0"]
    assert not hosts[1].asked
