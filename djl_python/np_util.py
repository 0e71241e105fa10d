"""Lists of arrays as bytes: DJL's NDList format, and numpy's npz."""

import io
import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAGIC, _VERSION, _DENSE, _UNKNOWN_LAYOUT = "NDAR", 3, "default", ord("?")


def to_nd_list(np_list: Any) -> bytearray:
    arrays = _as_arrays(np_list)
    encoded = bytearray(struct.pack(">i", len(arrays)))
    for array in arrays:
        rank, data = array.ndim, array.astype(array.dtype.newbyteorder("<")).tobytes()
        dtype = "BOOLEAN" if array.dtype == bool else array.dtype.name.upper()
        encoded += _pack_text(_MAGIC) + struct.pack(">i?", _VERSION, False) + _pack_text(_DENSE) + _pack_text(dtype)
        encoded += struct.pack(f">i{rank}qi{rank}h", rank, *array.shape, rank, *[_UNKNOWN_LAYOUT] * rank)
        encoded += struct.pack(">ci", b"<", len(data)) + data
    return encoded


def to_npz(np_list: Any) -> bytes:
    np.savez(buffer := io.BytesIO(), *_as_arrays(np_list))
    return buffer.getvalue()


def from_nd_list(encoded: bytes | bytearray) -> list[NDArray[Any]]:
    """Reads npz too."""
    stream = io.BytesIO(encoded)
    if encoded.startswith(b"PK"):
        return list(np.load(stream).values())
    try:
        return [_read_array(stream) for _ in range(_read(stream, "i")[0])]
    except (struct.error, TypeError, ValueError) as error:
        raise ValueError(f"The data is not a valid NDList: {error}") from None


def _as_arrays(np_list: Any) -> list[NDArray[Any]]:
    return [np.asarray(array) for array in (np_list if isinstance(np_list, list | tuple) else [np_list])]


def _read_array(stream: io.BytesIO) -> NDArray[Any]:
    if _read_text(stream) != _MAGIC or _read(stream, "i") != (_VERSION,):
        raise ValueError(f"an array does not begin with {_MAGIC} version {_VERSION}")
    if _read(stream, "?")[0]:
        _read_text(stream)  # its name
    _read_text(stream)  # dense or sparse
    dtype = np.dtype(_read_text(stream).lower().replace("boolean", "bool"))
    shape = _read(stream, f"{_read(stream, 'i')[0]}q")
    _read(stream, f"{_read(stream, 'i')[0]}h")  # what each axis means
    order, size = _read(stream, "ci")
    if size != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{size} bytes do not make an array of shape {shape}")
    return np.frombuffer(stream.read(size), dtype.newbyteorder(order.decode())).reshape(shape).astype(dtype)


def _pack_text(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def _read_text(stream: io.BytesIO) -> str:
    return stream.read(_read(stream, "H")[0]).decode()


def _read(stream: io.BytesIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f">{layout}", stream.read(struct.calcsize(f">{layout}")))
