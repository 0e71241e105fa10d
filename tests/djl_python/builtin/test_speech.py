"""Whisper's pipeline through the server: it hears what a request holds, and opens nothing that one names."""

import base64
import subprocess

import pytest

from tests.media_host import MediaHost
from tests.sounds import tone, wav
from tests.support import WHISPER, Server

SOUND = wav(tone())
QUICK = {"generate_kwargs": {"max_new_tokens": 3, "num_beams": 1, "language": "en"}}


@pytest.fixture(scope="module")
def hosts():
    with MediaHost({"a.wav": SOUND}) as listed, MediaHost({"a.wav": SOUND}) as unlisted:
        yield listed, unlisted


@pytest.fixture(scope="module")
def server(hosts):
    options = {
        "task": "automatic-speech-recognition",
        "allowed_media_domains": hosts[0].address,
        "max_audio_seconds": 5,
        "threads": 1,
    }
    with Server(WHISPER, settings={f"option.{key}": value for key, value in options.items()}) as server:
        yield server


def hear(server, inputs, **parameters):
    text = base64.b64encode(inputs).decode() if isinstance(inputs, bytes) else inputs
    return server.invoke({"inputs": text, "parameters": QUICK | parameters})


def test_audio_comes_in_the_request_or_from_a_listed_host(server, hosts):
    inline, fetched = hear(server, SOUND).json(), hear(server, hosts[0].url("a.wav")).json()
    assert (list(inline), fetched, hosts[0].asked) == (["text"], inline, ["/a.wav"])
    reply = server.http.post("/invocations", content=wav(tone(6)), headers={"Content-Type": "audio/wav"})
    assert reply.json()["error"] == "inputs: there are more than 5 s of audio (option.max_audio_seconds)"


def test_no_path_is_opened_and_no_other_host_is_asked(server, hosts, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(SOUND)
    for address in (hosts[1].url("a.wav"), str(path), path.as_uri()):
        csv = server.http.post("/invocations", content=f"inputs\n{address}", headers={"Content-Type": "text/csv"})
        plain = server.http.post("/invocations", content=address, headers={"Content-Type": "text/plain"})
        fields = [reply.json()["error"].partition(":")[0] for reply in (hear(server, address), csv, plain)]
        assert fields == ["inputs", "inputs.0", "inputs.0"]
    assert not hosts[1].asked


def test_chunks_are_counted(server):
    reply = hear(server, SOUND, chunk_length_s=1, stride_length_s=0.499)
    assert (reply.status_code, "chunks; the limit is 128 (option.max_n)" in reply.text) == (424, True)


@pytest.mark.thorough
def test_formats_that_need_ffmpeg(server, hosts, tmp_path):
    def converted(sound, name, *options):
        subprocess.run(["ffmpeg", "-v", "error", "-i", "-", *options, tmp_path / name], input=sound, check=True)
        return (tmp_path / name).read_bytes()

    assert hear(server, converted(SOUND, "a.flac")).json() == hear(server, SOUND).json()
    for name in ("a.mp3", "a.ogg", "a.m4a", "a.webm", "a.wav"):
        assert list(hear(server, converted(SOUND, name, "-ar", "48000", "-ac", "2")).json()) == ["text"]
    assert "option.max_audio_seconds" in hear(server, converted(wav(tone(600) * 0), "long.flac")).text
    for playlist in (
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{hosts[1].url('a.wav')}\n#EXT-X-ENDLIST\n",
        f"ffconcat version 1.0\nfile {tmp_path / 'a.flac'}\n",
    ):
        assert "inputs: the audio is empty or damaged" in hear(server, playlist.encode()).text
    assert not hosts[1].asked
