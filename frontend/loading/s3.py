"""Download from S3. Credentials, region and endpoint are boto3's, from the usual AWS variables and files."""

from collections.abc import Callable
from pathlib import Path

from protocol.errors import LoadError


def download_from_s3(bucket: str, key: str, folder: Path, report: Callable[[str], None]) -> Path:
    """Return the file if `key` names one object, else `folder`, holding all objects under that prefix."""
    url = f"s3://{bucket}/{key}"
    try:
        import boto3
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise LoadError(f"{url} needs boto3, which comes with Rollserve's s3 extra") from None

    done = 0

    def count(size: int) -> None:
        nonlocal done
        done += size
        report(f"Downloading from S3: {done / 1e6:.0f} of {sum(sizes.values()) / 1e6:.0f} MB")

    try:
        client = boto3.client("s3")
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        listed = {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}
        # The prefix "model" must not match "model-old/".
        prefix = key.rstrip("/") + "/" if key else ""
        sizes = {name: size for name, size in listed.items() if name.startswith(prefix) and not name.endswith("/")}
        if not sizes and key in listed and key != prefix:
            sizes = {key: listed[key]}
            client.download_file(bucket, key, str(file := folder / Path(key).name), Callback=count)
            return file
        if not sizes:
            raise LoadError(f"There is nothing under {url}")
        for name in sizes:
            target = (folder / name.removeprefix(prefix)).resolve()
            if not target.is_relative_to(folder.resolve()):
                raise LoadError(f"The object {name!r} under {url} would land outside the model's folder")
            target.parent.mkdir(parents=True, exist_ok=True)
            client.download_file(bucket, name, str(target), Callback=count)
    except (BotoCoreError, ClientError, OSError) as error:
        raise LoadError(f"Cannot download {url}: {error}") from None
    return folder
