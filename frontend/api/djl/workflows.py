"""Pass a request through a workflow's models. Steps that do not need each other run at once."""

import asyncio
import contextlib
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from frontend.api.djl.calls import invoke
from frontend.config.urls import local_path
from frontend.config.workflow import INPUT, AdapterUse, Workflow, WorkflowStep
from frontend.failures import ClientError, Conflict
from frontend.http.inner_requests import KeptReply, inner_request, keep_whole, while_connected
from frontend.http.state import state_of
from frontend.models.adapters import RegisteredAdapter
from frontend.models.model import ServedModel
from protocol.lmi import ADAPTER_HEADER
from protocol.wire.messages import Content


class _Value(NamedTuple):
    headers: dict[str, str]
    content: Content

    @property
    def body(self) -> bytes:
        return dict(self.content).get("data", self.content[0][1] if self.content else b"")


class _StepRefused(Exception):
    """A model answered with an error, which becomes the workflow's reply."""

    def __init__(self, reply: KeptReply) -> None:
        self.reply = reply


async def run_workflow(request: Request, workflow: Workflow, content: Content) -> Response:
    for source in workflow.models.values():
        state_of(request).registry.find(source.name, source.version).check_room()
    return _WorkflowResponse(request, workflow, content)


class _WorkflowResponse(Response):
    """The last model's reply goes to the client as it comes."""

    def __init__(self, request: Request, workflow: Workflow, content: Content) -> None:
        self._request, self._workflow = request, workflow
        self._input = _Value({}, content)
        self._values: dict[str, asyncio.Task[_Value]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await while_connected(self._request, self._start_last())
        except _StepRefused as refusal:
            response = refusal.reply.as_response()
        finally:
            for task in self._values.values():
                if not task.cancel() and not task.cancelled():
                    task.exception()  # only the first failure is reported
        await response(scope, receive, send)

    async def _start_last(self) -> Response:
        *earlier, (_, last) = self._workflow.steps.items()
        self._values = {name: asyncio.create_task(self._compute(step)) for name, step in earlier}
        value = await self._gather(last)
        if last.function in self._workflow.models:
            return (await self._call(last, value))[1]
        return KeptReply(200, value.headers, [value.body]).as_response()

    async def _compute(self, step: WorkflowStep) -> _Value:
        value = await self._gather(step)
        if step.function not in self._workflow.models:
            return value
        reply = await keep_whole(*await self._call(step, value))
        if reply.status >= 300:
            raise _StepRefused(reply)
        entries = reply.entries if len(reply.entries) > 1 or any(key for key, _ in reply.entries) else []
        # The client's content type describes the client's body.
        return _Value({"content-type": ""} | reply.headers, entries or [("data", reply.body)])

    async def _gather(self, step: WorkflowStep) -> _Value:
        """Several arguments become an entry each, under their names."""
        names = [name for name in step.arguments if name != INPUT]
        found = dict(zip(names, await asyncio.gather(*map(self._values.__getitem__, names)), strict=True))
        values = [found.get(name, self._input) for name in step.arguments]
        if len(values) == 1:
            return values[0]
        return _Value(values[0].headers, [(name, each.body) for name, each in zip(step.arguments, values, strict=True)])

    async def _call(self, step: WorkflowStep, value: _Value) -> tuple[Request, Response]:
        source = self._workflow.models[step.function]
        model = state_of(self._request).registry.find(source.name, source.version)
        if step.adapter:
            await asyncio.shield(_register(model, step.adapter))
        chosen = {ADAPTER_HEADER.lower(): step.adapter.name} if step.adapter else {}
        request = inner_request(self._request, value.headers | chosen)
        return request, await invoke(request, model, value.content)


async def _register(model: ServedModel, use: AdapterUse) -> None:
    """On first use. Two requests may race to it."""
    adapters = model.ready_pool().adapters
    if not model.takes_adapters:
        raise ClientError(f"{model.name} takes no LoRA adapters: that needs option.enable_lora, and a handler for them")
    if use.name not in adapters:
        with contextlib.suppress(Conflict):
            await adapters.register(RegisteredAdapter(use.name, str(local_path(use.src) or use.src)))
