"""Request bodies that come compressed."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

from frontend.failures import ClientError, UnsupportedEncoding
from protocol.errors import shorten

MAX_MEMBERS = 4096  # bgzip makes a member of each 64 KiB

_GZIP_FORMAT = 16 + zlib.MAX_WBITS
_INPUT_BYTES = 2**16  # at each member's end, zlib copies what is left of its input
_OUTPUT_BYTES = 2**20
_THREAD = ThreadPoolExecutor(1, "gzip")  # bodies take turns on it, a piece each


def is_gzip(content_encoding: str) -> bool:
    """False for a body that is not compressed. Any other encoding is refused."""
    names = [name for part in content_encoding.lower().split(",", 8) if (name := part.strip()) not in ("", "identity")]
    if names not in ([], ["gzip"], ["x-gzip"]):
        raise UnsupportedEncoding(f"Content-Encoding must be gzip or identity, got {shorten(content_encoding)!r}")
    return bool(names)


class GzipDecoder:
    """Unpacks a body as it arrives, in pieces, so that the caller can stop at a limit."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP_FORMAT)
        self._members = 0

    async def unpack(self, data: bytes) -> AsyncIterator[bytes]:
        loop, pieces = asyncio.get_running_loop(), self._unpack(data)
        while (piece := await loop.run_in_executor(_THREAD, next, pieces, None)) is not None:
            yield piece

    def finish(self) -> None:
        if self._members and not self._member.eof:
            raise _damaged("it is cut short")

    def _unpack(self, data: bytes) -> Iterator[bytes]:
        for start in range(0, len(data), _INPUT_BYTES):
            rest = data[start : start + _INPUT_BYTES]
            while rest:
                if self._member.eof or not self._members:
                    self._begin_member()
                try:
                    yield self._member.decompress(rest, _OUTPUT_BYTES)
                except zlib.error as error:
                    raise _damaged(str(error).rpartition(": ")[2]) from None
                rest = self._member.unused_data if self._member.eof else self._member.unconsumed_tail

    def _begin_member(self) -> None:
        if self._members == MAX_MEMBERS:
            raise _damaged(f"it has more than {MAX_MEMBERS} members")
        self._member = zlib.decompressobj(_GZIP_FORMAT)
        self._members += 1


def _damaged(cause: str) -> ClientError:
    return ClientError(f"Content-Encoding is gzip, but the body cannot be unpacked: {cause}")
