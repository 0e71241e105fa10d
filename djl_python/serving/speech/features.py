"""What Whisper hears: a log-mel spectrogram, with a frame for each 10 ms."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from djl_python.engine.kernels.memory import Floats

SAMPLING_RATE, HOP = 16_000, 160
FRAMES_PER_SECOND = SAMPLING_RATE // HOP

_WINDOW = np.hanning(401)[:-1].astype(np.float32)
_FRAMES_AT_ONCE = 1024
_SILENCE, _DYNAMIC_RANGE = 1e-10, 8  # the second in powers of ten
# Slaney's scale is linear up to a knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MEL, _GROWTH_PER_MEL = 1000, 15, 6.4 ** (1 / 27)


def log_mel(samples: Floats, bins: int, fewest_frames: int) -> Floats:
    """`[frames, bins]`. A shorter sound is filled with silence."""
    filled = np.pad(samples, (0, max(0, fewest_frames * HOP - len(samples))))
    frames = sliding_window_view(np.pad(filled, len(_WINDOW) // 2, "reflect"), len(_WINDOW))[::HOP][:-1]
    energies = np.zeros((bins, len(frames)), np.float32)
    for start in range(0, min(len(frames), (len(samples) + len(_WINDOW)) // HOP + 1), _FRAMES_AT_ONCE):
        spectra = np.fft.rfft(frames[start : start + _FRAMES_AT_ONCE] * _WINDOW)
        powers = np.ascontiguousarray((spectra.real**2 + spectra.imag**2).T)
        # A filter covers few frequencies. And BLAS's threads would spin beside ours.
        for row, (first, weights) in zip(energies, _filters(bins), strict=True):
            row[start : start + len(spectra)] = np.einsum("f,ft->t", weights, powers[first : first + len(weights)])
    levels = np.log10(np.maximum(energies, _SILENCE))
    return np.ascontiguousarray((np.maximum(levels, levels.max() - _DYNAMIC_RANGE).T + 4) / 4, np.float32)


@functools.cache
def _filters(bins: int) -> list[tuple[int, Floats]]:
    """Triangles of equal area, each as its first frequency and its weights from there on."""
    highest = _KNEE_MEL + np.log(SAMPLING_RATE / 2 / _KNEE_HERTZ) / np.log(_GROWTH_PER_MEL)
    mels, hertz = np.linspace(0, highest, bins + 2), np.fft.rfftfreq(len(_WINDOW), 1 / SAMPLING_RATE)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MEL, mels / _KNEE_MEL, _GROWTH_PER_MEL ** (mels - _KNEE_MEL))
    triangles = (np.interp(hertz, own, (0, 2 / (own[2] - own[0]), 0)) for own in sliding_window_view(corners, 3))
    return [(int(np.argmax(each > 0)), each[each > 0].astype(np.float32)) for each in triangles]
