"""The typed request that a prompt and LMI's parameters stand for."""

import functools
import heapq
import logging

from djl_python.request import Request
from protocol.errors import InvalidRequest, shorten
from protocol.generation import UNLIMITED, GenerationRequest
from protocol.grammar import Constraints
from protocol.lmi import Parameters, adapter_name
from protocol.model_info import ModelInfo
from protocol.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


_KNOWN = {*Parameters.model_fields, "stop", "ignore_eos", "adapter_id"}
_WRITTEN_BACK = Parameters.model_fields.keys() - Constraints.model_fields.keys()


def to_generation_request(request: Request, tokenizer: Tokenizer, limits: ModelInfo) -> GenerationRequest:
    """Check the input, and write its parameters back in their checked form, for formatters to read."""
    text_input, tool_use = request.request_input, request.request_input.tool_use
    parameters = Parameters.parse(text_input.parameters | request.parameters)
    text_input.parameters |= parameters.model_dump(
        include=_WRITTEN_BACK & text_input.parameters.keys(), exclude_unset=True
    )
    if unknown := heapq.nsmallest(20, (str(name)[:100] for name in text_input.parameters if name not in _KNOWN)):
        _warn_once(shorten(repr(unknown)))
    if parameters.num_beams > 1:
        raise InvalidRequest("num_beams", "beam search is not supported; sample with best_of instead")
    if max(parameters.n, parameters.best_of) > 1 and request.is_streamed:
        raise InvalidRequest("n" if parameters.n > 1 else "best_of", "must be 1 in a streamed reply")
    parameters.check_limits(limits, text_input.is_chat)

    prompt_field = "messages" if text_input.is_chat else "inputs"
    if not isinstance(request.input_text, str):
        raise InvalidRequest(prompt_field, "must be a string")
    text, images = request.input_text, text_input.images
    if not text_input.is_chat:
        text, images = limits.split_images(prompt_field, text)
    limits.check_text(prompt_field, text)
    ids = tokenizer.encode(text, parameters.add_special_tokens)
    prompt_ids, sequences = ids[-(parameters.truncate or 0) :], max(parameters.n, parameters.best_of)
    room = min(parameters.max_new_tokens, limits.room_after(prompt_field, prompt_ids))
    # Formatters may read any token and its alternatives, so all are kept, whatever the reply shows.
    if parameters.max_new_tokens != UNLIMITED:
        field = "max_tokens" if text_input.is_chat else "max_new_tokens"
        limits.check_listed(field, sequences, room, parameters.top_n_tokens)
    if parameters.return_full_text:
        limits.check_listed("return_full_text", sequences, len(ids))
    return GenerationRequest(
        prompt_ids=prompt_ids,
        max_new_tokens=min(room, limits.most_listed(sequences, parameters.top_n_tokens)),
        min_new_tokens=min(parameters.min_new_tokens, limits.max_model_len),
        sequences=sequences,
        sampling=parameters.sampling(),
        stop_ids=parameters.stop_token_ids,
        ignore_eos=parameters.ignore_eos_token,
        stop_strings=parameters.stop_sequences,
        keep_stop_string=parameters.include_stop_str_in_output,
        skip_special_tokens=parameters.skip_special_tokens and not tool_use,
        grammar=tool_use.grammar if tool_use else parameters.to_grammar(),
        top_logprobs=parameters.top_n_tokens,
        score_prompt=parameters.decoder_input_details,
        adapter=adapter_name(request.adapter),
        images=images,
        tenant=text_input.tenant,
    )


@functools.lru_cache(maxsize=256)
def _warn_once(names: str) -> None:
    logger.warning("The engine ignores the parameters %s", names)
