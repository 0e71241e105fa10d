"""The built-in text-generation handler. The worker loads and calls it like any other."""

from pathlib import Path
from typing import Any

from djl_python.inputs import Input
from djl_python.lmi.engine_batch import EngineBatch
from djl_python.lmi.replies import FormattedReplier, Replier
from djl_python.lmi.schema import Body, to_generation_request
from djl_python.outputs import Output
from djl_python.request_io import TextInput
from djl_python.text.loading import load_generator
from protocol.errors import LoadError
from protocol.messages import CAN_CANCEL, TAKES_TYPED_REQUESTS
from protocol.schema import parse_json_object
from protocol.settings import Options

ROLLSERVE_CAPABILITIES = {TAKES_TYPED_REQUESTS, CAN_CANCEL}


class HuggingFaceService:
    def __init__(self) -> None:
        self.initialized = False

    def initialize(self, properties: dict[str, Any]) -> None:
        self._options = Options.parse(properties, "option.")
        if self._options.rolling_batch == "disable":
            raise LoadError("option.rolling_batch is disable, but the built-in handler serves only a rolling batch")
        self.generator, self._info = load_generator(Path(properties["model_dir"]), self._options)
        self.rolling_batch = EngineBatch(self.generator, self._parse)
        self.initialized = True

    def describe(self) -> Output:
        """The warm-up call's output: what the frontend needs to make typed requests."""
        output = Output().add_property("rolling_batch", "true")
        return output.add(self._info.model_dump(), "model_info").add(self.generator.tokenizer.definition, "tokenizer")

    def inference(self, inputs: Input) -> Output:
        return self.rolling_batch.step(inputs)

    def _parse(self, item: Input) -> Replier:
        body = Body.parse(parse_json_object(bytes(item.get_as_bytes("data"))))
        parameters: dict[str, Any] = body.parameters | {"stream": body.stream}
        if parameters.get("seed") is None:
            parameters["seed"] = int(item.get_as_string("seed"))
        named = parameters.get("output_formatter") or self._options.output_formatter
        text_input = TextInput(
            client_request_id=item.get_property("requestId"),
            output_formatter=named or ("jsonlines" if body.stream else "json"),
            parameters=parameters,
            input_text=body.inputs,
        )
        return FormattedReplier(to_generation_request(text_input, self.generator.tokenizer, self._info), text_input)


_service = HuggingFaceService()


def handle(inputs: Input) -> Output:
    if not _service.initialized:
        _service.initialize(inputs.get_properties())
    return _service.describe() if inputs.is_empty() else _service.inference(inputs)
