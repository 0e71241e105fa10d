"""Archives unpack into their folder, and nowhere else."""

import io
import shutil
import tarfile
import zipfile

import pytest

from frontend.loading.artifacts import fetch_folder
from protocol.errors import LoadError
from tests.support import EXAMPLES


def fetch(archive):
    (scratch := archive.parent / "scratch").mkdir()
    return fetch_folder(str(archive), scratch, lambda text: None)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_lone_folder_in_an_archive_is_entered(tmp_path, kind):
    archive = tmp_path / shutil.make_archive(str(tmp_path / "m"), kind, EXAMPLES, "plain")
    assert (fetch(archive) / "model.py").read_text() == (EXAMPLES / "plain/model.py").read_text()


def tar_of(path, *members):
    with tarfile.open(path, "w") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member, io.BytesIO())
    return path


def zip_of(path, name):
    with zipfile.ZipFile(path, "w") as zipped:
        zipped.writestr(name, "x")
    return path


@pytest.mark.parametrize(
    "make",
    [
        lambda at: zip_of(at / "m.zip", "../../escaped"),
        lambda at: zip_of(at / "m.zip", f"{at}/escaped"),
        lambda at: tar_of(at / "m.tar", ("../../escaped", tarfile.REGTYPE, "")),
        lambda at: tar_of(at / "m.tar", ("out", tarfile.SYMTYPE, "../.."), ("out/escaped", tarfile.REGTYPE, "")),
        lambda at: tar_of(at / "m.tar", ("link", tarfile.LNKTYPE, "../../m.tar")),
    ],
    ids=["zip parent", "zip absolute", "tar parent", "tar symbolic link", "tar hard link"],
)
def test_an_archive_that_reaches_outside_is_refused(tmp_path, make):
    with pytest.raises(LoadError, match="outside"):
        fetch(make(tmp_path))
    assert not (tmp_path / "escaped").exists()


@pytest.mark.parametrize("name", ["m.zip", "m.tar.gz"])
def test_a_damaged_archive_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"not an archive")
    with pytest.raises(LoadError, match=f"Cannot unpack .*{name}"):
        fetch(tmp_path / name)
