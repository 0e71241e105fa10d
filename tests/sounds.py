"""Small sounds, as samples and as files."""

import io
import wave
from pathlib import Path

import av
import numpy as np

from djl_python.serving.speech.audio import decode_audio

SPEECH = Path(__file__).with_name("speech")


def tone(seconds=1, rate=16_000):
    return (np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * 440 / rate) * 2**14).astype(np.int16)


def wav(samples, rate=16_000):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()


def speech(name):
    """The samples of a file in `speech/`."""
    return (decode_audio("", (SPEECH / f"{name}.ogg").read_bytes(), 16_000, 600).clip(-1, 0.999) * 2**15).astype(
        np.int16
    )


def encoded(samples, container, codec, rate=48_000, layout="stereo"):
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = 16_000, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()
