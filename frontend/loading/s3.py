"""Download from S3. Credentials, region and endpoint are boto3's, from the usual AWS variables and files."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from frontend.loading.disk import check_room, failed_load
from protocol.errors import LoadError, missing_extra


def download_from_s3(bucket: str, key: str, folder: Path, report: Callable[[str], None]) -> Path:
    """Return the file if `key` names one object, else `folder`, holding all objects under that prefix."""
    url = f"s3://{bucket}/{key}"
    try:
        import boto3
    except ImportError:
        raise LoadError(missing_extra(url, "boto3", "s3")) from None

    done = 0

    def count(size: int) -> None:
        nonlocal done
        done += size
        report(f"Downloading from S3: {done / 1e6:.0f} of {total / 1e6:.0f} MB")

    try:
        client = boto3.Session().client("s3")  # the default session is not safe for loads that overlap
        prefix = key.rstrip("/") + "/" if key else ""
        sizes = _find_objects(client, bucket, key, prefix)
        check_room(folder, total := sum(sizes.values()))
        if key in sizes:
            client.download_file(bucket, key, str(file := folder / Path(key).name), Callback=count)
            return file
        for name in sizes:
            target = (folder / name.removeprefix(prefix)).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise LoadError(f"The object {name!r} under {url} would land outside the model's folder")
            target.parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, name, str(target), Callback=count)
    except LoadError:
        raise
    except Exception as error:  # the errors of boto3, botocore, s3transfer and urllib3 have no other base in common
        last = getattr(error, "last_exception", None)  # RetriesExceededError says nothing of the cause itself
        raise failed_load(f"Cannot download {url}: {error}{f': {last}' if last else ''}", error) from None
    return folder


def _find_objects(client: Any, bucket: str, key: str, prefix: str) -> dict[str, int]:
    """The size of each object under `prefix`, or else of the object `key`."""
    from botocore.exceptions import ClientError

    url, may_be_object = f"s3://{bucket}/{key}", key != prefix
    try:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        listed = {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}
    except ClientError as refusal:
        if refusal.response["Error"]["Code"] != "AccessDenied":
            raise
        # A role may read objects that it may not list.
        with contextlib.suppress(ClientError):
            if may_be_object:
                return {key: client.head_object(Bucket=bucket, Key=key)["ContentLength"]}
        raise LoadError(
            f"Cannot download {url}: it is no object that s3:GetObject allows, and a folder needs s3:ListBucket too. "
            f"{refusal}"
        ) from None
    # The key "model" must not match "model-old/".
    if sizes := {name: size for name, size in listed.items() if name.startswith(prefix) and not name.endswith("/")}:
        return sizes
    if may_be_object and key in listed:
        return {key: listed[key]}
    raise LoadError(f"There is nothing under {url}")
