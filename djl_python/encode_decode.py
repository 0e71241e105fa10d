"""Bodies to Python values and back, by content type."""

import csv
import io
from typing import Any

import numpy as np

from djl_python.inputs import Input
from djl_python.outputs import Output

_CSV_COLUMNS = {"inputs", "question", "context"}
# Each becomes an object of some sixty bytes.
MAX_CSV_LINES = 2**20
MAX_CSV_COMMAS = 2**23


def decode(inputs: Input, content_type: str | None, key: str | None = None, require_csv_headers: bool = True) -> Any:
    """JSON as it is. Any other type as `{"inputs": value}`."""
    value: Any
    match media_type := media_type_of(content_type):
        case "" if not inputs.get_as_bytes(key):
            value = ""
        case "" | "application/json":
            return inputs.get_as_json(key)
        case "text/csv":
            return decode_csv(inputs, require_csv_headers, key)
        case "text/plain":
            value = [inputs.get_as_string(key)]
        case "tensor/npz" | "tensor/ndlist":
            value = inputs.get_as_numpy(key)
        case "application/x-npy":
            value = [np.load(io.BytesIO(inputs.get_as_bytes(key)))]
        case "application/x-www-form-urlencoded":
            value = inputs.get_as_string(key)
        case _:
            value = inputs.get_as_image(key) if media_type.startswith("image/") else inputs.get_as_bytes(key)
    return {"inputs": value}


def decode_csv(inputs: Input, require_headers: bool = True, key: str | None = None) -> Any:
    text = inputs.get_as_string(key)
    if max(text.count("\n"), text.count("\r")) > MAX_CSV_LINES or text.count(",") > MAX_CSV_COMMAS:
        raise ValueError(f"The CSV has more than {MAX_CSV_LINES} lines or {MAX_CSV_COMMAS} commas")
    rows = [row for row in csv.reader(io.StringIO(text, newline="")) if any(map(str.strip, row))]
    if not require_headers:
        try:
            return np.array(rows, float)
        except ValueError as error:
            raise ValueError(f"CSV without a header must be a table of numbers: {error}") from None
    header = [name.strip() for name in rows[0]] if rows else []
    if not _CSV_COLUMNS.intersection(header):
        raise ValueError("The first line of the CSV must name a column inputs, question or context, among commas")
    if uneven := [row for row in rows if len(row) != len(header)]:
        raise ValueError(f"A CSV row has {len(uneven[0])} fields, but the header has {len(header)}; quote any commas")
    records = [dict(zip(header, row, strict=True)) for row in rows[1:]]
    return {"inputs": [record["inputs"] for record in records] if "inputs" in header else records}


def encode(outputs: Output, prediction: Any, content_type: str | None, key: str | None = None) -> None:
    media_type = media_type_of(content_type)
    if media_type in ("", "*/*", "application/json"):
        outputs.add_as_json(prediction, key).add_property("Content-Type", "application/json")
    elif media_type == "text/csv":
        outputs.add(encode_csv(prediction), key).add_property("Content-Type", media_type)
    elif media_type == "tensor/npz":
        outputs.add_as_npz(prediction, key).add_property("Content-Type", media_type)
    else:
        outputs.add_as_numpy(prediction, key).add_property("Content-Type", "tensor/ndlist")


def encode_csv(content: list[dict[str, Any]]) -> str:
    writer = csv.DictWriter(text := io.StringIO(), list({name: None for row in content for name in row}))
    writer.writeheader()
    writer.writerows(content)
    return text.getvalue()


def media_type_of(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()
