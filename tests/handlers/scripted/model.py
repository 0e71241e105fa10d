"""The real engine, with logits that make it say what the prompt's last script spells. Grammars still apply."""

import functools
import os
import re
import time
from pathlib import Path

import tokenizers

from djl_python.engine.runners.kernel_runner import KernelRunner

FOLDER = Path(os.environ["SCRIPTED_FOLDER"])
TOKENIZER = tokenizers.Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
unscripted = KernelRunner.forward


@functools.lru_cache(64)
def script_of(prompt_ids):
    """Its tokens, and the one before which it waits for as long as there is a file named `hold`."""
    scripts = re.findall(r"script:([0-9a-f]*):", TOKENIZER.decode(prompt_ids))
    if not scripts:
        return None, None
    before, pause, after = bytes.fromhex(scripts[-1]).decode().partition("⏸")
    first = TOKENIZER.encode(before).ids
    return first + TOKENIZER.encode(f"{after}<|im_end|>").ids, len(first) if pause else None


def forward(self, chunks, logits):
    unscripted(self, chunks, logits)
    places = [(chunk.sequence.request, position) for chunk in chunks for position in chunk.logit_positions]
    for row, (request, position) in zip(logits, places, strict=False):
        (script, pause), index = script_of(tuple(request.prompt_ids)), position + 1 - len(request.prompt_ids)
        while index == pause and (FOLDER / "hold").exists():
            time.sleep(0.01)
        if script:
            row[script[min(index, len(script) - 1)]] = 1000


KernelRunner.forward = forward
