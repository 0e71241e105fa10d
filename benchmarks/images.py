"""How long SmolVLM takes to answer about a picture, against transformers in process, and whether they agree.

    .venv/bin/python -m benchmarks.images

Each round has a new picture. The time is that of a one-token answer. Run it on an idle machine.
"""

import itertools
import json
import statistics
import time
from contextlib import ExitStack
from functools import partial

import torch
import transformers

from tests.pictures import data_url, drawing, saved
from tests.support import SMOL_VLM, Server, model_folder

PICTURES = list(itertools.product(("ellipse", "rectangle"), ("red", "blue", "green", "yellow", "black", "orange")))
QUESTION = {"type": "text", "text": "What colour and shape is this?"}
OPTIONS = {
    "16 bits": {},
    "bfloat16 products": {"option.bfloat16_products": "true"},
    "int8": {"option.quantize": "int8"},
}


def by_transformers(model, processor, settings, picture, tokens):
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[picture], return_tensors="pt", **settings)
    answer = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0, inputs.input_ids.shape[1] :]
    return processor.decode(answer, skip_special_tokens=True).strip()


def by_us(server, picture, tokens):
    parts = [{"type": "image_url", "image_url": {"url": data_url(saved(picture))}}, QUESTION]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": tokens, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"].strip()


def timed(way, picture):
    start = time.perf_counter()
    way(picture, 1)
    return time.perf_counter() - start


def main():
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_folder(SMOL_VLM), dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(model_folder(SMOL_VLM))
    for name, settings, count in (("one tile", {"do_image_splitting": False}, len(PICTURES)), ("17 tiles", {}, 3)):
        with ExitStack() as servers:
            peer, ways = partial(by_transformers, model, processor, settings), {}
            for way, options in OPTIONS.items():
                server = Server(SMOL_VLM, settings=options | {"option.mm_processor_kwargs": json.dumps(settings)})
                ways[way] = partial(by_us, servers.enter_context(server))
            pictures = [drawing(shape, colour, (512, 512)) for shape, colour in PICTURES[:count]]
            rounds = [(timed(peer, each), {way: timed(run, each) for way, run in ways.items()}) for each in pictures]
            expected = [peer(each, 12) for each in pictures] if settings else []
            print(f"{name}: transformers {statistics.median(theirs for theirs, _ in rounds):.2f} s")
            for way, run in ways.items():
                ratios = sorted(theirs / ours[way] for theirs, ours in rounds)
                others = [
                    (text, own)
                    for each, text in zip(pictures, expected, strict=False)
                    if (own := run(each, 12)) != text
                ]
                agreement = f"; {count - len(others)} of {count} answers are the same {others or ''}" * bool(expected)
                print(
                    f"  {way}: {statistics.median(ratios):.2f} times ({ratios[0]:.2f} to {ratios[-1]:.2f}){agreement}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
