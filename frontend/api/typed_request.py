"""What every typed dialect does first and last: find the model for a JSON body, and queue the requests made of it."""

import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from frontend.api.djl import calls as djl
from frontend.batching.affinity import name_prefixes
from frontend.config.urls import DEFAULT_TAG
from frontend.failures import ClientError, ModelNotFound, WrongKind
from frontend.http.bodies import parse_body, work_on_body
from frontend.http.operation import Dialect, Operation
from frontend.http.state import record_of, state_of
from frontend.jobs.job import Job
from frontend.jobs.wakeup import Wakeup
from frontend.models.handshake import EncoderModel, TextModel
from frontend.models.model import Kind, ServedModel
from protocol.chat.answer import AnswerPlan
from protocol.chat.conversation import Conversation
from protocol.chat.infill import Infill, encode_infill
from protocol.chat.options import GenerationOptions
from protocol.chat.pipeline import Chat
from protocol.chat.template.prompt import Prompt, encode_prompt
from protocol.errors import InvalidRequest, shorten
from protocol.json.schema import Schema
from protocol.lmi import ADAPTER_HEADER, adapter_name, choose_adapter
from protocol.wire.batch import TENANT
from protocol.wire.generation import GenerationRequest
from protocol.wire.messages import Content

Body = TypeVar("Body", bound=Schema)
Result = TypeVar("Result")
Kinds = Sequence[Kind]
KindsFor = Kinds | Callable[[dict[str, Any]], Kinds]  # they may depend on the body
Serve = Callable[["ApiCall"], Awaitable[Response]]

CHAT_PATH = "/v1/chat/completions"  # a model's formatters apply here too, so the worker then reads the chat
GENERATORS: Kinds = ["generator"]
ENCODERS: Kinds = "embedding", "reranker", "classifier"
ANY_KIND: Kinds = "generator", *ENCODERS

_PLACEHOLDER_NAMES = (
    "tgi",
    "dummy",
    "lmi",
    "whisper-1",
)  # sent by clients that assume a server has one model, as "claude-…" is
_SAMPLING = "max_tokens", "temperature", "top_p", "top_k", "seed", "stream", "n"  # for traces
_COUNTED_CONTEXT = 2**17
_DESCRIPTIONS = {
    "generator": "a generator",
    "embedding": "an embedder",
    "classifier": "a classifier",
    "reranker": "a reranker",
    "transcriber": "a speech model",
}


@dataclasses.dataclass
class ApiCall:
    request: Request
    model: ServedModel
    fields: dict[str, Any]
    adapter: str | None = None
    adapted: TextModel | None = None  # the model with that adapter's tokenizer and chat template
    name_asked: str | None = None  # the body's `model`, as it came
    _more_bytes: int = 0
    _changed: Wakeup = dataclasses.field(default_factory=Wakeup)

    @property
    def generator(self) -> TextModel:
        if not self.model.text:
            raise self._wrong_kind(["generator"])
        return self.adapted or self.model.text

    @property
    def model_name(self) -> str:
        return self.adapter or self.model.aliases[0]

    async def find_adapter(self, content: Content) -> None:
        adapters, header = self.model.ready_pool().adapters, self.request.headers.get(ADAPTER_HEADER)
        field, given = choose_adapter(header, dict(content).get("adapter"), self.fields, adapters)
        if name := adapter_name(given):
            if not (adapter := adapters.get(name)):
                raise InvalidRequest(field, f"there is no adapter {shorten(repr(name))}")
            self.adapter, self.adapted = name, await self.generator.through(adapter)

    def encoder(self, *kinds: Kind) -> EncoderModel:
        if not self.model.encoder or (kinds and self.model.kind not in kinds):
            raise self._wrong_kind(kinds)
        return self.model.encoder

    async def parse(self, kind: type[Body]) -> Body:
        return await self.work(lambda: kind.parse(self.fields))

    async def work(self, function: Callable[[], Result], more_bytes: int = 0) -> Result:
        """`more_bytes` are those that the request brings in beside its body. They count from now on."""
        self._more_bytes += more_bytes
        return await work_on_body(self.request, function, self._more_bytes)

    def make_job(self, typed: GenerationRequest, waits_indefinitely: bool = False) -> Job:
        """From any thread. Its time grows with the request."""
        properties = djl.own_properties(self.request)
        typed = typed.model_copy(update={"adapter": self.adapter}) if self.adapter else typed
        job = Job(properties, [("data", typed.encode())], True, self._changed)
        job.input_tokens, job.waits_indefinitely = typed.input_tokens, waits_indefinitely
        job.adapter, job.transcript = typed.adapter, [] if record_of(self.request).keeps_text else None
        job.prefixes = name_prefixes(typed.prompt_ids, properties.get(TENANT), typed.adapter)
        return job

    def submit(self, jobs: list[Job]) -> list[Job]:
        self.model.submit(*jobs, has_reserved=True)
        return jobs

    async def encode_chat(
        self, conversation: Conversation, add_special_tokens: bool = False, is_only_counted: bool = False
    ) -> tuple[Prompt, list[int]]:
        info = self.generator.info
        if is_only_counted:  # agents count a history to learn that it does not fit
            info = info.model_copy(update={"max_model_len": max(info.max_model_len, _COUNTED_CONTEXT)})
        return await self.generator.tokenizers.run(None, partial(encode_prompt, info, conversation, add_special_tokens))

    async def submit_chat(self, chat: Chat, waits_indefinitely: bool = False) -> tuple[Job, AnswerPlan]:
        record_of(self.request).note_prompt(chat.conversation)
        prompt, ids = await self.encode_chat(chat.conversation, chat.options.add_special_tokens)
        job = await self.work(lambda: self.make_job(chat.to_request(prompt, ids), waits_indefinitely))
        return self.submit([job])[0], chat.plan_answer(prompt)

    async def encode_text(
        self, field: str, prompt: str | Infill, add_special_tokens: bool
    ) -> tuple[list[int], list[int]]:
        """A prompt that needs no chat template, and the tokens that end its answer beside the usual ones."""
        info, tokenizers = self.generator.info, self.generator.tokenizers
        if isinstance(prompt, str):
            info.check_text(field, prompt)
            record_of(self.request).note_prompt(prompt)
            return await tokenizers.encode_async(prompt, add_special_tokens), []
        info.check_length(field, prompt.characters)
        ids, endings = await tokenizers.run(None, partial(encode_infill, field, prompt))
        return ids, [token for token in endings if token < info.vocab_size]

    async def submit_text(self, field: str, prompt: str | Infill, options: GenerationOptions) -> Job:
        ids, endings = await self.encode_text(field, prompt, options.add_special_tokens)
        options.stop_token_ids = [*options.stop_token_ids, *endings]
        typed = await self.work(lambda: options.to_request(field, ids, options.to_grammar(), self.generator.info))
        return self.submit([await self.work(lambda: self.make_job(typed))])[0]

    def _wrong_kind(self, wanted: Kinds) -> WrongKind:
        needs = " or ".join(_DESCRIPTIONS[kind] for kind in wanted or ANY_KIND)
        return WrongKind(
            f"{self.model.name} is {_DESCRIPTIONS[self.model.kind or 'generator']}, but this route needs {needs}"
        )


def typed_route(
    dialect: Dialect, path: str, serve: Serve, kinds: KindsFor, summary: str, body: Any, reply: Any, event: Any = None
) -> Operation:
    """`kinds` are the models to prefer if the request names none. The last three are for the OpenAPI document."""

    async def endpoint(request: Request) -> Response:
        content = await djl.read_content(request)
        try:
            fields, fault = await parse_body(request, dict(content).get("data", b"")), None
        except InvalidRequest as error:
            fields, fault = {}, error.problem  # a raw handler may take what is not JSON
        name = fields.get("model")
        model = await find_model(request, content, fields, kinds(fields) if callable(kinds) else kinds)
        has_formatters = path == CHAT_PATH and _has_formatters(request, content, fields, model)
        if not model.kind or has_formatters or (path == "/" and model.speech):
            return await djl.invoke(request, model, content)
        if fault:
            raise ClientError(fault)
        with model.reserving():
            call = ApiCall(request, model, fields, name_asked=name if isinstance(name, str) else None)
            if model.text:
                await call.find_adapter(content)
            return await serve(call)

    return Operation(dialect, "POST", path, endpoint, summary, body=body, reply=reply, event=event)


def _has_formatters(request: Request, content: Content, fields: dict[str, Any], model: ServedModel) -> bool:
    """The model, or the adapter that the request names."""
    if names := [adapter.name for adapter in model.adapters if adapter.has_formatters]:
        _, given = choose_adapter(request.headers.get(ADAPTER_HEADER), dict(content).get("adapter"), fields, names)
        if adapter_name(given) in names:
            return True
    return bool(model.text and model.text.has_formatters)


async def find_model(request: Request, content: Content, fields: dict[str, Any], kinds: Kinds) -> ServedModel:
    """One of the library's is loaded first."""
    name, record = djl.read_model_fields(request, content)[0] or fields.get("model"), record_of(request)
    await state_of(request).library.load(name if isinstance(name, str) else None)
    record.check_model(*(model := _find_loaded(request, content, fields, kinds)).all_names)
    record.settings = {name: fields[name] for name in _SAMPLING if isinstance(fields.get(name), int | float)}
    return model


def _find_loaded(request: Request, content: Content, fields: dict[str, Any], kinds: Kinds) -> ServedModel:
    registry, (name, version) = state_of(request).registry, djl.read_model_fields(request, content)
    if name:
        return registry.find(name, version)
    if not isinstance(name := fields.get("model"), str | None):
        raise InvalidRequest("model", "must be a string")
    try:
        return registry.find(name, None, kinds)
    except ModelNotFound:
        if owners := [model for model in registry if model.pool and name in model.pool.adapters]:
            return owners[0]
        if name and name.endswith(DEFAULT_TAG) and (bare := name.removesuffix(DEFAULT_TAG)) and ":" not in bare:
            fields["model"] = bare  # it may be an adapter's
            return _find_loaded(request, content, fields, kinds)
        is_placeholder = name in _PLACEHOLDER_NAMES or (name or "").startswith("claude")
        # DJL never looks at `model`, so any name reaches a lone handler that gets raw bodies.
        with contextlib.suppress(ClientError):
            only = registry.find(None, None, kinds if is_placeholder else ())
            if is_placeholder or not only.kind or (only.text and only.text.has_formatters):
                return only
        raise


async def find_model_without_body(request: Request, kinds: Kinds) -> ApiCall:
    call = ApiCall(request, await find_model(request, await djl.read_content(request), {}, kinds), {})
    call.model.ready_pool()
    if not call.model.kind:
        raise WrongKind(f"The handler of {call.model.name} does not describe its model")
    return call
