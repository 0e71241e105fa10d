"""A file of audio, as samples of one channel."""

import io
import subprocess
import wave

import numpy as np
from numpy.typing import NDArray

from protocol.errors import InvalidRequest

# No playlists: such a file names other files and hosts.
_FORMATS = "wav,w64,aiff,au,caf,flac,mp3,aac,ac3,amr,asf,ogg,mov,matroska,avi,nistsphere"
_DECODE_SECONDS = 30


def decode_audio(field: str, data: bytes, rate: int, most_seconds: float) -> NDArray[np.float32]:
    """Decoding stops a little past `most_seconds`, since hours of silence fit in a small file."""
    samples = _read_plain_wav(data, rate)
    return _run_ffmpeg(field, data, rate, most_seconds + 1) if samples is None else samples


def _read_plain_wav(data: bytes, rate: int) -> NDArray[np.float32] | None:
    """What needs no conversion needs no ffmpeg."""
    try:
        with wave.open(io.BytesIO(data)) as file:
            if (file.getsampwidth(), file.getframerate(), file.getnchannels()) != (2, rate, 1):
                return None
            frames = file.readframes(len(data))
    except (wave.Error, EOFError, RuntimeError):
        return None
    return (np.frombuffer(frames, np.int16, len(frames) // 2) / 2**15).astype(np.float32) if frames else None


def _run_ffmpeg(field: str, data: bytes, rate: int, seconds: float) -> NDArray[np.float32]:
    command = [
        *("ffmpeg", "-loglevel", "quiet", "-protocol_whitelist", "cache,pipe", "-format_whitelist", _FORMATS),
        *("-read_ahead_limit", "-1", "-i", "cache:pipe:0"),  # the cache can seek, as an MP4 with its index last needs
        *("-vn", "-ac", "1", "-ar", str(rate), "-fs", str(int(seconds * rate * 4)), "-f", "f32le", "pipe:1"),
    ]
    try:
        output = subprocess.run(command, input=data, capture_output=True, timeout=_DECODE_SECONDS).stdout
    except FileNotFoundError:
        problem = f"the audio is not a 16-bit mono WAV file of {rate} Hz. For others, install ffmpeg on the server"
        raise InvalidRequest(field, problem) from None
    except subprocess.TimeoutExpired:
        raise InvalidRequest(field, f"the audio could not be decoded within {_DECODE_SECONDS} s") from None
    if not output:
        raise InvalidRequest(field, "the audio is empty or damaged, or in no format such as WAV, FLAC, MP3, Ogg or MP4")
    return np.frombuffer(output, np.float32).copy()
