"""The messages between the frontend and a worker. Each is one ZeroMQ frame holding one msgpack map."""

from typing import Annotated, Literal

import msgpack
from pydantic import BaseModel, Field, TypeAdapter

from protocol.errors import LoadError, ProtocolError

VERSION = 1

# For a worker on another machine: the frontend's public key, its own and its secret one, in Z85 with spaces between.
CURVE_VARIABLE = "ROLLSERVE_CURVE_KEYS"

Content = list[tuple[str, bytes]]  # ordered, and a key may repeat

# What a handler module may list in its `ROLLSERVE_CAPABILITIES`.
CAN_CANCEL = "cancel"
CAN_PAUSE = "pause"
CAN_RESUME = "resume"  # counts only beside the two above
TAKES_TYPED_REQUESTS = "typed_requests"
TAKES_ENCODINGS = "encodings"
# What the worker adds, from what it finds in the handler.
HAS_FORMATTERS = "formatters"
IS_CONCURRENT = "concurrent"
TAKES_ADAPTERS = "adapters"

# A property of `Ready`. By it, later workers are told to load the same files.
MODEL_FOLDER = "model_folder"

# In the reply to `register_adapter`: a property that names a folder with a `tokenizer.json`, and a content entry.
ADAPTER_TOKENIZER, ADAPTER_TEMPLATE = "tokenizer_folder", "chat_template"

# A property of that reply, which names the adapter's files by their content. Calls for other workers repeat it.
ADAPTER_DIGEST = "adapter_digest"

ASYNC_FAILURE = "Async Inference Failure"  # a reply's message when an async handler raised


class FilesChanged(LoadError):
    """A model's or an adapter's files are not those that were loaded before. Its status is the reply's code."""

    status = 412


class FileState(BaseModel):
    """One of a model's files, as a worker found it."""

    size: int
    stamp: str = Field(pattern=r"^\w+$")  # while it is the same, so are the bytes
    digest: str = ""  # their SHA-256, if it is known yet


class Hello(BaseModel):
    """A worker's first message."""

    type: Literal["hello"] = "hello"
    version: int = VERSION


class Load(BaseModel):
    """Import the handler and give it the warm-up call. Answered by `Ready`, or by a `Reply` with an error code."""

    type: Literal["load"] = "load"
    id: int
    model_dir: str
    properties: dict[str, str]
    files: dict[str, FileState] = {}  # those of the first worker's `Ready`
    needs_digests: bool = False  # later workers may be on other machines


class Ready(BaseModel):
    type: Literal["ready"] = "ready"
    id: int
    capabilities: list[str] = []
    properties: dict[str, str] = {}  # of the warm-up call's output
    content: Content = []
    files: dict[str, FileState] = {}


class Call(BaseModel):
    type: Literal["call"] = "call"
    id: int
    properties: dict[str, str] = {}
    content: Content = []


class Reply(BaseModel):
    type: Literal["reply"] = "reply"
    id: int
    last: bool = True
    code: int = Field(200, ge=200, le=599)
    message: str = "OK"
    properties: dict[str, str] = {}
    content: Content = []

    @property
    def body(self) -> bytes:
        """The entry `data`, else the first one."""
        named = (value for key, value in self.content if key == "data")
        return next(named, self.content[0][1] if self.content else b"")


class Progress(BaseModel):
    """The call is advancing. Its timeout starts again."""

    type: Literal["progress"] = "progress"
    id: int
    text: str = ""


class Abandon(BaseModel):
    """Nobody reads this call's replies any more. The worker still marks one as the last."""

    type: Literal["abandon"] = "abandon"
    id: int


Message = Hello | Load | Ready | Call | Reply | Progress | Abandon

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def encode(message: Message) -> memoryview:
    """A view, since each copy of a large body holds up every stream."""
    packer = msgpack.Packer(autoreset=False, unicode_errors="replace", buf_size=2**12, default=vars)
    packer.pack(vars(message))
    return memoryview(packer.getbuffer())


def decode(frame: bytes | memoryview) -> Message:
    try:
        return _MESSAGE.validate_python(msgpack.unpackb(frame))
    except ValueError as error:
        raise ProtocolError(f"malformed message: {error}") from None
