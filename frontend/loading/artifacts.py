"""From a model's URL to a folder on this machine."""

import http.client
import tarfile
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from frontend.config.urls import NoSuchModel, hub_id, is_archive, is_gguf, local_path, split_url
from frontend.loading.disk import check_room, failed_load
from frontend.loading.s3 import download_from_s3

_DOWNLOAD_TIMEOUT = 60

Report = Callable[[str], None]


def fetch_folder(url: str, scratch: Path, report: Report) -> Path:
    """Whatever has to be downloaded or unpacked goes under `scratch`. A Hub id gets an empty folder.

    A GGUF file is returned as it is.
    """
    if hub_id(url):
        return new_folder(scratch)
    path = local_path(url) or fetch(url, scratch, report)
    if path.is_file() and not is_archive(path.name) and is_gguf(path):
        is_plain = "://" not in url and not url.startswith("file:")
        return Path(url).expanduser().absolute() if is_plain else path  # a link's own name leads to the other parts
    if path.is_file() and is_archive(path.name):
        report(f"Unpacking {path.name}")
        unpack(path, path := new_folder(scratch))
    elif not path.is_dir():
        raise NoSuchModel(f"There is no folder or archive {url}, and no such GGUF file")
    contents = [entry for entry in path.iterdir() if not entry.name.startswith((".", "__"))]
    return (contents[0] if len(contents) == 1 and contents[0].is_dir() else path).resolve()


def fetch(url: str, scratch: Path, report: Report) -> Path:
    """Download a file, or everything under an S3 prefix."""
    parts, folder = split_url(url), new_folder(scratch)
    if parts.scheme == "s3":
        return download_from_s3(parts.netloc, parts.path.lstrip("/"), folder, report)
    if parts.scheme not in ("http", "https"):
        raise NoSuchModel(f"Cannot load {url}: a model's URL is a path, or file, http, https, s3 or hf")
    target = folder / (Path(parts.path).name or "download")
    try:
        with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT) as response, target.open("wb") as file:
            while chunk := response.read(2**20):
                file.write(chunk)
                report(f"Downloading {target.name}: {file.tell() / 1e6:.0f} MB")
            if response.length:
                raise ValueError(f"the connection closed {response.length} bytes early")
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise failed_load(f"Cannot download {parts.hostname}{parts.path}: {error}", error, NoSuchModel) from None
    return target


def unpack(archive: Path, folder: Path) -> None:
    try:
        if zipfile.is_zipfile(archive) and archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                _check_members([(each.filename, each.file_size) for each in zipped.infolist()], folder)
                zipped.extractall(folder)  # which writes links as plain files
        else:
            with tarfile.open(archive) as tar:
                _check_members([(each.name, each.size) for each in tar], folder)
                tar.extractall(folder, filter="data")  # which refuses devices, and links that lead outside
    except (OSError, ValueError, EOFError, RuntimeError, tarfile.TarError, zipfile.BadZipFile, zlib.error) as error:
        raise failed_load(f"Cannot unpack {archive}: {str(error).splitlines()[0]}", error) from None


def _check_members(members: list[tuple[str, int]], folder: Path) -> None:
    for name, _ in members:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name!r} would land outside the model's folder")
    check_room(folder, sum(size for _, size in members))


def new_folder(scratch: Path) -> Path:
    return Path(tempfile.mkdtemp(dir=scratch))
