"""What a worker's `Ready` says of its model, in the form that dialects need to make typed requests."""

from collections.abc import Container
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from frontend.config.model import ModelConfig
from frontend.models.adapters import RegisteredAdapter
from frontend.tokenizer_pool.pool import TokenizerPool
from protocol.compatibility import OUR_ENTRY_POINTS
from protocol.config.settings import Options
from protocol.errors import LoadError
from protocol.wire import messages
from protocol.wire.encoder_info import EncoderInfo
from protocol.wire.messages import MODEL_FOLDER, TAKES_ENCODINGS, TAKES_TYPED_REQUESTS, Ready
from protocol.wire.model_info import ModelInfo
from protocol.wire.transcription import SPEECH_INFO, SpeechInfo

Info = TypeVar("Info", bound=BaseModel)

_NEEDS = {
    TAKES_TYPED_REQUESTS: "a rolling batch (set option.rolling_batch=auto)",
    TAKES_ENCODINGS: "plain calls (set option.rolling_batch=disable)",
}


class TextModel(NamedTuple):
    """A generator."""

    info: ModelInfo
    tokenizers: TokenizerPool
    has_formatters: bool
    is_built_in: bool

    async def through(self, adapter: RegisteredAdapter) -> "TextModel":
        return self._replace(
            info=self.info.with_template(adapter.chat_template) if adapter.chat_template else self.info,
            tokenizers=await self.tokenizers.bound_to(adapter.tokenizer) if adapter.tokenizer else self.tokenizers,
        )


class EncoderModel(NamedTuple):
    info: EncoderInfo
    tokenizers: TokenizerPool
    is_built_in: bool  # no code of the user's sees a request


def check_capabilities(ready: Ready, served: Container[str | None]) -> None:
    """`served` are the kinds of typed requests that the model's batchers take."""
    for capability, need in _NEEDS.items():
        if capability in ready.capabilities and capability not in served:
            raise LoadError(
                f"The handler lists {capability!r} in ROLLSERVE_CAPABILITIES, "
                f"which needs {need} and a handler that is not async"
            )


def read_text_model(ready: Ready, options: Options, has_ray: bool) -> TextModel | None:
    if TAKES_TYPED_REQUESTS not in ready.capabilities or SPEECH_INFO in dict(ready.content):
        return None
    info = _read_info(ready, ModelInfo, "model_info")
    info = info.model_copy(update=options.request_limits() | {"chat_settings": options.chat_settings()})
    is_built_in = messages.CAN_RESUME in ready.capabilities and MODEL_FOLDER in ready.properties
    tokenizers = _start_tokenizers(ready, info.max_input_tokens, options, has_ray)
    return TextModel(info, tokenizers, messages.HAS_FORMATTERS in ready.capabilities, is_built_in)


def read_speech_info(ready: Ready) -> SpeechInfo | None:
    is_speech = TAKES_TYPED_REQUESTS in ready.capabilities and SPEECH_INFO in dict(ready.content)
    return _read_info(ready, SpeechInfo, SPEECH_INFO) if is_speech else None


def read_encoder_model(ready: Ready, config: ModelConfig, has_ray: bool) -> EncoderModel | None:
    if not (info := read_encoder_info(ready)):
        return None
    options = config.options
    is_ours = options.entry_point in OUR_ENTRY_POINTS
    is_built_in = is_ours and not (config.folder / "model.py").exists()
    return EncoderModel(info, _start_tokenizers(ready, info.max_model_len, options, has_ray), is_built_in)


def read_encoder_info(ready: Ready) -> EncoderInfo | None:
    return _read_info(ready, EncoderInfo, "encoder_info") if TAKES_ENCODINGS in ready.capabilities else None


def _read_info(ready: Ready, kind: type[Info], key: str) -> Info:
    try:
        return kind.model_validate_json(dict(ready.content)[key])
    except (KeyError, ValueError) as error:
        raise LoadError(f"A handler of typed requests must return {key} and tokenizer: {error}") from None


def _start_tokenizers(ready: Ready, max_input_len: int, options: Options, has_ray: bool) -> TokenizerPool:
    on_ray = None
    if has_ray:
        from frontend.cluster.tokenizers import RayTokenizer

        on_ray = RayTokenizer
    try:
        return TokenizerPool(dict(ready.content)["tokenizer"], max_input_len, options, on_ray)
    except (KeyError, ValueError) as error:
        raise LoadError(f"A handler of typed requests must return a tokenizer: {error}") from None
