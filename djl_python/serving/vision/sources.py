"""Fetch media and decode images within the operator's limits."""

import asyncio
import base64
import io
from concurrent.futures import ThreadPoolExecutor

import aiohttp
from PIL import Image, ImageOps, UnidentifiedImageError
from yarl import URL

from protocol.config.media import ImageLimits, ImageSource
from protocol.errors import InvalidRequest, shorten

FORMATS = "PNG", "JPEG", "GIF", "WEBP", "TIFF"
_MOST_ELONGATED = 200  # a processor that scales the short side up would make a thinner one huge
_FETCH_SECONDS = 10


def fetch(source: ImageSource, limits: ImageLimits, kind: str = "image") -> bytes:
    """The one way in which a request's URL is read. `kind` is for errors."""
    if not source.is_inline:
        with ThreadPoolExecutor(1) as thread:  # the caller's own may be running an async handler's loop
            return thread.submit(asyncio.run, _download(source, limits, kind)).result()
    head, _, text = source.url.partition(",")
    try:
        if not head.lower().endswith(";base64"):
            raise ValueError("it does not say ;base64")
        data = base64.b64decode(text)
    except ValueError as error:
        raise InvalidRequest(source.field, f"the data URL of {_one(kind)} cannot be read: {error}") from None
    limits.check_bytes(source, len(data), kind)
    return data


def decode(source: ImageSource, data: bytes, limits: ImageLimits, formats: tuple[str, ...] = FORMATS) -> Image.Image:
    """The first frame, turned upright. Its size is checked before any pixel is read."""
    try:
        image = Image.open(io.BytesIO(data), formats=formats)
        width, height = image.size
        if width * height > limits.max_image_pixels:
            raise Image.DecompressionBombError
        if max(image.size) > _MOST_ELONGATED * min(image.size):
            raise ValueError(f"at {width} by {height} pixels, one side is over {_MOST_ELONGATED} times the other")
        return ImageOps.exif_transpose(image).convert("RGBA" if image.has_transparency_data else "RGB")
    except Image.DecompressionBombError:
        problem = f"the image has more than {limits.max_image_pixels} pixels (option.max_image_pixels)"
    except UnidentifiedImageError:
        problem = f"the image is damaged, or is none of {', '.join(formats)}"
    except Exception as error:  # each of Pillow's decoders fails in its own way
        problem = f"the image cannot be used: {shorten(str(error), 200)}"
    raise InvalidRequest(source.field, problem)


async def _download(source: ImageSource, limits: ImageLimits, kind: str) -> bytes:
    """With no redirects and no proxy, so that the host which is asked is the one that was checked."""
    try:
        url = _checked(source, limits, kind)
        async with (
            asyncio.timeout(_FETCH_SECONDS),
            aiohttp.ClientSession(auto_decompress=False, headers={"accept-encoding": "identity"}) as http,
            http.get(url, allow_redirects=False) as reply,
        ):
            if reply.status != 200:
                raise InvalidRequest(source.field, f"the {kind}'s host answered {reply.status}")
            limits.check_bytes(source, reply.content_length or 0, kind)
            data = bytearray()
            async for chunk in reply.content.iter_any():
                data += chunk
                limits.check_bytes(source, len(data), kind)
            return bytes(data)
    except TimeoutError:
        raise InvalidRequest(source.field, f"the {kind} did not arrive within {_FETCH_SECONDS} s") from None
    except aiohttp.ClientError as error:
        raise InvalidRequest(source.field, f"the {kind} cannot be fetched: {type(error).__name__}") from None


def _checked(source: ImageSource, limits: ImageLimits, kind: str) -> URL:
    try:
        url = URL(source.url)
        names = {f"{url.host_subcomponent}:{url.port}", url.host_subcomponent if url.is_default_port() else None}
    except ValueError:
        url, names = URL(), set()
    if url.scheme not in ("http", "https") or not url.host:
        raise InvalidRequest(source.field, f"{_one(kind)} must be a data, http or https URL")
    if not names & limits.allowed_hosts:
        host = shorten(f"{url.host_port_subcomponent}")
        raise InvalidRequest(source.field, f"{host!r} is not in option.allowed_media_domains; send a data URL")
    return url


def _one(kind: str) -> str:
    return "an image" if kind == "image" else kind
