"""A file of audio, as samples of one channel. Its content says what it is, and decoding opens nothing else."""

import io
import time
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from protocol.errors import InvalidRequest, missing_extra, shorten

# No playlists: such a file names other files and hosts.
_FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,ac3,amr,asf,ogg,mov,matroska,avi,mpeg,nistsphere"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "max_pixels": "1"}  # no picture is decoded
_DECODE_SECONDS = 30
_MOST_BAD_PACKETS = 2  # a tag or a cut at the end of a sound file looks like one


def decode_audio(field: str, data: bytes, rate: int, most_seconds: float) -> NDArray[np.float32]:
    """Hours of silence fit in a small file, so its length is checked while it is decoded."""

    def check(seconds: float) -> None:
        if seconds > most_seconds:
            raise InvalidRequest(field, f"there are more than {most_seconds:g} s of audio (option.max_audio_seconds)")

    if frames := _read_plain_wav(data, rate):
        check(len(frames) // 2 / rate)
        return np.frombuffer(frames, np.int16, len(frames) // 2).astype(np.float32) / np.float32(2**15)
    try:
        import av
    except ImportError:
        problem = f"the audio is not a 16-bit mono WAV file of {rate} Hz. {missing_extra('Any other', 'av', 'audio')}"
        raise InvalidRequest(field, problem) from None

    resampler, parts = av.AudioResampler("flt", "mono", rate), []
    seconds, deadline = 0.0, time.monotonic() + _DECODE_SECONDS
    try:
        with av.open(io.BytesIO(data), "r", options=dict(_OPTIONS), metadata_errors="ignore") as file:
            for frame in _decode_frames(file, av.InvalidDataError):
                check(seconds := seconds + frame.samples / frame.sample_rate)
                if time.monotonic() > deadline:
                    raise InvalidRequest(field, f"the audio could not be decoded within {_DECODE_SECONDS} s")
                parts += [each.to_ndarray()[0].copy() for each in resampler.resample(frame)]
        parts += [each.to_ndarray()[0] for each in resampler.resample(None)]
        if not parts or not np.isfinite(samples := np.concatenate(parts)).all():
            raise ValueError("it has no samples, or they are not finite")
    except InvalidRequest:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        problem = "the audio is empty or damaged, or in no format such as WAV, FLAC, MP3, Ogg, WebM or MP4"
        raise InvalidRequest(field, f"{problem} ({shorten(str(getattr(error, 'strerror', error)))})") from None
    return np.asarray(samples, np.float32)


def _read_plain_wav(data: bytes, rate: int) -> bytes:
    """What needs no conversion needs no extra."""
    try:
        with wave.open(io.BytesIO(data)) as file:
            is_plain = (file.getsampwidth(), file.getframerate(), file.getnchannels()) == (2, rate, 1)
            return frames if is_plain and len(frames := file.readframes(len(data))) > 1 else b""
    except (wave.Error, EOFError, RuntimeError):
        return b""


def _decode_frames(file: Any, bad_packet: type[Exception]) -> Iterator[Any]:
    if not file.streams.audio:
        raise ValueError("it has no sound track")
    failures = 0
    for packet in file.demux(file.streams.audio[0]):
        try:
            yield from packet.decode()
        except bad_packet:
            if (failures := failures + 1) > _MOST_BAD_PACKETS:
                raise
