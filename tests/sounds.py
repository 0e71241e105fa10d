"""Small sounds, as samples and as files."""

import io
import wave

import numpy as np


def tone(seconds=1, rate=16_000):
    return (np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * 440 / rate) * 2**14).astype(np.int16)


def wav(samples, rate=16_000):
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return file.getvalue()
