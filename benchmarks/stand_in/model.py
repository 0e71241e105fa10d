"""A worker that sleeps 20 ms a step, as if a GPU computed. Each request gets 250 tokens, typed or as lines."""

import time

from tokenizers import Tokenizer, models

from djl_python import Input, Output
from protocol.wire import batch
from protocol.wire.generation import TokenEvent, encode_events
from protocol.wire.model_info import ModelInfo

ROLLSERVE_CAPABILITIES = ["typed_requests"]
TOKENS = 250


def item(is_typed: bool, is_last: bool) -> bytes:
    line = '{"token": {"id": 1, "text": " word", "log_prob": -0.25}}\n'
    events = encode_events([TokenEvent(0, 1, " word", " word", -0.25, (), "length" if is_last else None)])
    return Output.binary_encode(
        ({"data": "", "events": events} if is_typed else {"data": line}) | {"last": is_last, "tokens": 1}
    )


ITEMS = {(is_typed, is_last): item(is_typed, is_last) for is_typed in (False, True) for is_last in (False, True)}
streams: list[tuple[bool, int]] = []  # whether it is typed, and its tokens to come


def handle(inputs: Input) -> Output:
    output = Output()
    if inputs.is_empty():
        output.add(ModelInfo(max_model_len=1024, vocab_size=2).model_dump_json(), "model_info")
        return output.add(Tokenizer(models.WordLevel({"?": 0, " word": 1}, "?")).to_str(), "tokenizer")
    time.sleep(0.02)
    typed = batch.split_positions(inputs.properties.get(batch.TYPED))
    streams.extend((position in typed, TOKENS) for position in range(len(streams), inputs.get_batch_size()))
    for is_typed, left in streams:
        output.add(ITEMS[is_typed, left == 1])
    streams[:] = [(is_typed, left - 1) for is_typed, left in streams if left > 1]
    return output
