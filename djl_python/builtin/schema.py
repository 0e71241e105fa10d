"""The typed request that a prompt and LMI's parameters stand for."""

import functools
import heapq
import logging
from typing import ClassVar

from djl_python.request import Request
from protocol.errors import InvalidRequest, shorten
from protocol.lmi import LmiParameters, adapter_name
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import GenerationRequest
from protocol.wire.grammar import Constraints
from protocol.wire.model_info import ModelInfo

logger = logging.getLogger(__name__)


_KNOWN = {field.serialization_alias or name for name, field in LmiParameters.model_fields.items()}
_KNOWN |= {"stop", "ignore_eos", "adapter_id", "echo"}


class _ChatParameters(LmiParameters):
    names: ClassVar = {}


def to_generation_request(request: Request, tokenizer: Tokenizer, model: ModelInfo) -> GenerationRequest:
    """Check the input, and write its parameters back in their checked form, for formatters to read."""
    given, text = request.request_input, request.input_text
    kind, field = (_ChatParameters, "messages") if given.is_chat else (LmiParameters, "inputs")
    parameters = kind.parse(given.parameters | request.parameters)
    checked = parameters.model_dump(exclude=set(Constraints.model_fields), by_alias=True, exclude_unset=True)
    given.parameters |= {name: value for name, value in checked.items() if name in given.parameters}
    if unknown := heapq.nsmallest(20, (str(name)[:100] for name in given.parameters if name not in _KNOWN)):
        _warn_once(shorten(repr(unknown)))
    if parameters.num_beams > 1:
        raise InvalidRequest("num_beams", "beam search is not supported; sample with best_of instead")
    if parameters.sequences > 1 and request.is_streamed:
        raise InvalidRequest("n" if parameters.n > 1 else "best_of", "must be 1 in a streamed reply")
    parameters.check_limits(model)
    if not isinstance(text, str):
        raise InvalidRequest(field, "must be a string")
    text, images = (text, given.images) if given.is_chat else model.split_images(field, text)
    model.check_text(field, text)
    options = parameters.resolved()
    if given.chat:
        (chat, prompt), ids = given.chat, tokenizer.encode_with_breaks(text, parameters.add_special_tokens)
        typed: GenerationRequest = chat.to_request(prompt, ids, options)
    else:
        ids = tokenizer.encode(text, parameters.add_special_tokens)
        typed = options.to_request(field, ids, options.to_grammar(), model)
    if parameters.return_full_text:
        model.check_listed("return_full_text", typed.sequences, len(ids))
    return typed.model_copy(update={"adapter": adapter_name(request.adapter), "images": images, "tenant": given.tenant})


@functools.lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    logger.warning("The engine ignores the parameters %s", names)
