"""The checks of one request, in order: those that cost nothing come before any media is fetched."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from djl_python.builtin.pipeline_requests.inputs import load_field, load_inputs
from djl_python.builtin.pipeline_requests.media import Media
from djl_python.builtin.pipeline_requests.parameters import MEDIA, check_parameters
from djl_python.builtin.pipeline_requests.tasks import task_of
from djl_python.builtin.pipeline_requests.work import ModelBounds, Work
from protocol.json.schema import parse_json_object

_USUAL_SAMPLING_RATE = 16_000


class Arguments(NamedTuple):
    inputs: Any
    parameters: dict[str, Any]
    media: Media


@contextmanager
def screened(pipeline: Any, bounds: ModelBounds, inputs: Any, parameters: dict[str, Any]) -> Iterator[Arguments]:
    """Call the pipeline inside the block. Raises InvalidRequest, also from within that call."""
    task = task_of(pipeline)
    if pipeline.task == "decision":  # it would parse a string itself, and open the assets in it
        inputs = [_parsed(each, bounds) for each in inputs] if isinstance(inputs, list) else _parsed(inputs, bounds)
    work = Work(pipeline, task, bounds, inputs, check_parameters(parameters, task, bounds.limits))

    with ExitStack() as cleanup:
        rate = getattr(getattr(pipeline, "feature_extractor", None), "sampling_rate", _USUAL_SAMPLING_RATE)
        media, parameters = Media(bounds.limits, rate, cleanup), dict(parameters)
        parameters.pop("num_workers", None)  # a process for the inputs changes no result
        if task.kind != "unknown":
            for name in parameters.keys() & MEDIA.keys():
                parameters[name] = load_field(f"parameters.{name}", parameters[name], MEDIA[name], media)
        if task.chats_have_media and parameters.get("text") is not None:  # then the inputs are what it asks about
            parameters["text"] = load_inputs("parameters.text", parameters["text"], task, media)
            inputs = load_field("inputs", inputs, "image", media)
        else:
            inputs = load_inputs("inputs", inputs, task, media)
        work.check_loaded(inputs, parameters, media.seconds)
        with work.limiting_passes():
            yield Arguments(inputs, parameters, media)


def _parsed(request: Any, bounds: ModelBounds) -> Any:
    return parse_json_object(request.encode(), bounds.limits) if isinstance(request, str) else request
