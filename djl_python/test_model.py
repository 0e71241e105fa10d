"""Call a handler in this process, with no server: `python -m djl_python.test_model --help`."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from djl_python.inputs import Input
from djl_python.np_util import from_nd_list, to_nd_list, to_npz
from djl_python.outputs import Output, to_bytes
from djl_python.worker.handler import load_handler
from protocol.config.properties import options_from_environment, read_properties, without_prefix
from protocol.config.settings import Options
from protocol.wire import batch


def _create_request(body: bytes | bytearray, content_type: str, key: str | None) -> Input:
    request = Input()
    request.properties |= {"device_id": "-1", "content-type": content_type}
    request.content.add(key, bytearray(body))
    return request


def create_text_request(text: str, key: str | None = None) -> Input:
    return _create_request(text.encode(), "text/plain", key)


def create_json_request(value: Any, key: str | None = None) -> Input:
    return _create_request(to_bytes(value), "application/json", key)


def create_numpy_request(arrays: Any, key: str | None = None) -> Input:
    return _create_request(to_nd_list(arrays), "tensor/ndlist", key)


def create_npz_request(arrays: Any, key: str | None = None) -> Input:
    return _create_request(to_npz(arrays), "tensor/npz", key)


def create_concurrent_batch_request(
    inputs: list[Any],
    properties: list[Mapping[str, Any]] | None = None,
    serving_properties: Mapping[str, Any] | None = None,
) -> Input:
    request = Input()
    request.properties |= {**(serving_properties or {}), batch.BATCH_SIZE: len(inputs)}
    for position, body in enumerate(inputs):
        own = dict(properties[position] if properties else {})
        if "content-type" not in map(str.lower, own):
            own["Content-Type"] = "application/json"
        request.properties |= {batch.item_key(position, name): value for name, value in own.items()}
        request.content.add(batch.item_key(position, "data"), bytearray(to_bytes(body)))
    return request


def extract_output_as_bytes(outputs: Output, key: str | None = None) -> bytes:
    return to_bytes(outputs.content.value_at(0) if key is None else outputs.content.get(key))


def extract_output_as_string(outputs: Output, key: str | None = None) -> str:
    return extract_output_as_bytes(outputs, key).decode()


def extract_output_as_numpy(outputs: Output, key: str | None = None) -> list[Any]:
    return from_nd_list(extract_output_as_bytes(outputs, key))


extract_output_as_npz = extract_output_as_numpy


def decode_encoded_output_binary(binary: bytes | bytearray) -> dict[str, str]:
    return {key: value.decode() for key, value in batch.decode_map(bytes(binary)).items()}


class TestHandler:
    """There is no warm-up call. Instead every call carries the model's properties."""

    __test__ = False  # not a test case, whatever pytest makes of the name

    def __init__(self, entry_point: str | ModuleType, model_dir: str | None = None, handler: str = "handle") -> None:
        folder = Path(model_dir or ".").resolve()
        entries = options_from_environment(os.environ) | read_properties(folder / "serving.properties")
        self.serving_properties: dict[str, Any] = without_prefix(entries) | {"model_dir": str(folder)}
        if isinstance(entry_point, ModuleType):
            # A fresh service, so that one test's model does not serve the next.
            if hasattr(entry_point, "_service"):
                vars(entry_point)["_service"] = type(entry_point._service)()
            self._handle = getattr(entry_point, handler)
        else:
            self._handle = load_handler(folder, Options.parse({"entryPoint": entry_point, "handler": handler}))

    def inference(self, inputs: Input) -> Any:
        inputs.properties |= {
            key: value for key, value in self.serving_properties.items() if key not in inputs.properties
        }
        return self._handle(inputs)

    def inference_batch(self, inputs: list[Any], properties: Any = None, serving_properties: Any = None) -> Any:
        return self.inference(create_concurrent_batch_request(inputs, properties, serving_properties))

    def inference_rolling_batch(
        self, inputs: list[Any], properties: Any = None, serving_properties: Any = None
    ) -> dict[int, str]:
        """Step until every request has ended, and return the joined text of each."""
        texts, active = dict.fromkeys(range(len(inputs)), ""), list(range(len(inputs)))
        while active:
            output = self.inference_batch(inputs, properties, serving_properties)
            if output.code != 200:
                raise RuntimeError(f"The step failed: {extract_output_as_string(output)}")
            items = [batch.decode_item(to_bytes(value)) for value in output.content.values]
            for index, item in zip(active, items, strict=True):
                texts[index] += item.error or item.data.decode()
            active = [index for index, item in zip(active, items, strict=True) if not item.last]
            inputs, properties = [b""] * len(active), None
        return texts


def main() -> None:
    parser = argparse.ArgumentParser(description="Call a handler once, and print its output.")
    parser.add_argument("--model-dir", default=".")
    parser.add_argument("--entry-point", default="model.py")
    parser.add_argument("--handler", default="handle")
    parser.add_argument("--input", nargs="+", default=[], metavar="[KEY=]FILE")
    parser.add_argument("--parameters", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()

    request = Input()
    request.properties |= dict(pair.partition("=")[::2] for pair in arguments.parameters)
    for key, _, file in (entry.rpartition("=") for entry in arguments.input):
        request.content.add(key or "data", bytearray(Path(file).read_bytes()))
    output = TestHandler(arguments.entry_point, arguments.model_dir, arguments.handler).inference(request)
    print(output)
    for key, value in output.content if output else ():
        print(f"{key}: {to_bytes(value).decode(errors='replace')}")


if __name__ == "__main__":
    main()
