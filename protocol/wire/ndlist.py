"""Lists of arrays as bytes: DJL's NDList format, and numpy's npz."""

import io
import math
import struct
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAGIC, _VERSION, _DENSE, _UNKNOWN_LAYOUT = "NDAR", 3, "default", ord("?")

MAX_ARRAYS = 2**16
MAX_UNPACKED_BYTES = 2**28  # of an npz that is compressed
_MAX_AXES = 64  # numpy's own limit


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
        _check_npz(encoded)
        return list(np.load(stream).values())
    try:
        return [_read_array(stream) for _ in range(_read_count(stream, MAX_ARRAYS, "arrays"))]
    except (struct.error, TypeError, ValueError) as error:
        raise ValueError(f"The data is not a valid NDList: {error}") from None


def _check_npz(encoded: bytes | bytearray) -> None:
    if encoded.count(b"PK\1\2") > MAX_ARRAYS:  # each entry of a zip's directory begins so
        raise ValueError(f"The npz has more than {MAX_ARRAYS} arrays")
    entries = zipfile.ZipFile(io.BytesIO(encoded)).infolist()
    # zipfile stops these two at an entry's stated size, and unpacks the others whole.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise ValueError("The npz is compressed in a way that numpy does not write")
    if sum(entry.file_size for entry in entries) > max(MAX_UNPACKED_BYTES, len(encoded)):
        raise ValueError(f"The npz unpacks to more than {MAX_UNPACKED_BYTES} bytes")


def _as_arrays(np_list: Any) -> list[NDArray[Any]]:
    return [np.asarray(array) for array in (np_list if isinstance(np_list, list | tuple) else [np_list])]


def _read_array(stream: io.BytesIO) -> NDArray[Any]:
    if _read_text(stream) != _MAGIC or _read(stream, "i") != (_VERSION,):
        raise ValueError(f"an array does not begin with {_MAGIC} version {_VERSION}")
    if _read(stream, "?")[0]:
        _read_text(stream)  # its name
    _read_text(stream)  # dense or sparse
    dtype = np.dtype(_read_text(stream).lower().replace("boolean", "bool"))
    shape = _read(stream, f"{_read_count(stream, _MAX_AXES, 'axes')}q")
    _read(stream, f"{_read_count(stream, _MAX_AXES, 'axes')}h")  # what each axis means
    order, size = _read(stream, "ci")
    if size != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"{size} bytes do not make an array of shape {shape}")
    return np.frombuffer(stream.read(size), dtype.newbyteorder(order.decode())).reshape(shape).astype(dtype)


def _pack_text(text: str) -> bytes:
    return struct.pack(">h", len(text)) + text.encode()


def _read_text(stream: io.BytesIO) -> str:
    return stream.read(_read(stream, "H")[0]).decode()


def _read_count(stream: io.BytesIO, most: int, what: str) -> int:
    if (count := int(_read(stream, "i")[0])) > most:
        raise ValueError(f"it has {count} {what}; the limit is {most}")
    return count


def _read(stream: io.BytesIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f">{layout}", stream.read(struct.calcsize(f">{layout}")))
