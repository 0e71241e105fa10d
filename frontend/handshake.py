"""What a worker's `Ready` says of its model, in the form that dialects need to make typed requests."""

from typing import NamedTuple, TypeVar

from frontend.tokenizer_pool import TokenizerPool
from protocol.encoder_info import EncoderInfo
from protocol.errors import LoadError
from protocol.generation import ModelLimits
from protocol.messages import CAN_RESUME, HAS_FORMATTERS, MODEL_FOLDER, TAKES_ENCODINGS, TAKES_TYPED_REQUESTS, Ready
from protocol.model_info import ModelInfo
from protocol.resources import cpu_budget
from protocol.settings import Options
from protocol.text.tokenizer import Tokenizer

Info = TypeVar("Info", bound=ModelLimits)


class TextModel(NamedTuple):
    """A generator."""

    info: ModelInfo
    tokenizers: TokenizerPool
    has_formatters: bool
    is_built_in: bool


class EncoderModel(NamedTuple):
    info: EncoderInfo
    tokenizers: TokenizerPool


def read_text_model(ready: Ready, options: Options) -> TextModel | None:
    if TAKES_TYPED_REQUESTS not in ready.capabilities:
        return None
    info = _read_info(ready, ModelInfo, "model_info").model_copy(update=options.request_limits())
    is_built_in = CAN_RESUME in ready.capabilities and MODEL_FOLDER in ready.properties
    return TextModel(info, _read_tokenizer(ready), HAS_FORMATTERS in ready.capabilities, is_built_in)


def read_encoder_model(ready: Ready) -> EncoderModel | None:
    return EncoderModel(info, _read_tokenizer(ready)) if (info := read_encoder_info(ready)) else None


def read_encoder_info(ready: Ready) -> EncoderInfo | None:
    return _read_info(ready, EncoderInfo, "encoder_info") if TAKES_ENCODINGS in ready.capabilities else None


def _read_info(ready: Ready, kind: type[Info], key: str) -> Info:
    try:
        return kind.model_validate_json(dict(ready.content)[key])
    except (KeyError, ValueError) as error:
        raise LoadError(f"A handler of typed requests must return {key} and tokenizer: {error}") from None


def _read_tokenizer(ready: Ready) -> TokenizerPool:
    try:
        return TokenizerPool(Tokenizer(dict(ready.content)["tokenizer"]), cpu_budget())
    except (KeyError, ValueError) as error:
        raise LoadError(f"A handler of typed requests must return a tokenizer: {error}") from None
