"""DJL Serving's inference routes."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from frontend.api.djl import polling
from frontend.api.djl.calls import invoke, read_content, read_model_fields, read_properties
from frontend.api.djl.errors import DJL
from frontend.api.djl.on_request import find_or_load
from frontend.api.djl.workflows import run_workflow
from frontend.http.operation import Operation
from frontend.http.state import state_of
from protocol.json.schema import Schema
from protocol.lmi import LmiParameters


async def invocations(request: Request) -> Response:
    """The model is named in the path, or else in a field or a header."""
    registry, properties = state_of(request).registry, read_properties(request)
    if polling.STARTING_TOKEN in properties:
        return polling.poll(request, properties)
    name, version = request.path_params.get("name"), request.path_params.get("version")
    if name and len(versions := registry.matching(name, version)) == 1 and versions[0].source.origin != "request":
        versions[0].check_room()  # before the body is read
    content = await read_content(request)
    if not name:
        name, version = read_model_fields(request, content)
    if workflow := registry.find_workflow(name, version):
        answer = partial(run_workflow, workflow=workflow, content=content)
    else:
        answer = partial(invoke, model=await find_or_load(request, name, version, properties, content), content=content)
    return await (polling.start(request, answer) if polling.is_wanted(properties) else answer(request))


class Invocation(Schema):
    """The built-in handler's body. A handler of your own takes whatever it reads."""

    inputs: str
    parameters: LmiParameters = LmiParameters()
    stream: bool = False


_METHODS = "POST GET PUT PATCH DELETE"
_route = partial(Operation, DJL, body=Invocation)
ROUTES = [
    _route(_METHODS, "/invocations", invocations, "Call the model's handler"),
    _route(_METHODS, "/predictions/{name}", invocations, "Call a model by name"),
    _route(_METHODS, "/predictions/{name}/{version}", invocations, "Call one version of a model"),
    _route("POST GET", "/models/{name}/invoke", invocations, "Call a model by name, as SageMaker does"),
]
