"""How long SmolVLM takes to its first token about a picture, against transformers in process, and whether they agree.

    .venv/bin/python -m benchmarks.images

Each round has a new picture. Run it on an idle machine.
"""

import json
import statistics
import time

import torch
import transformers

from tests.pictures import data_url, drawing, saved
from tests.support import SMOL_VLM, Server, model_folder

COLOURS = "red", "blue", "green"
QUESTION = {"type": "text", "text": "What colour is this circle?"}


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main():
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_folder(SMOL_VLM), dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(model_folder(SMOL_VLM))
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": [{"type": "image"}, QUESTION]}], add_generation_prompt=True
    )

    def theirs(picture, settings):
        inputs = processor(text=prompt, images=[picture], return_tensors="pt", **settings)
        return processor.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1:])

    def ours(picture, server):
        parts = [{"type": "image_url", "image_url": {"url": data_url(saved(picture))}}, QUESTION]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1, "temperature": 0}
        return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]

    for name, settings in (("one tile", {"do_image_splitting": False}), ("17 tiles", {})):
        with Server(SMOL_VLM, settings={"option.mm_processor_kwargs": json.dumps(settings)}) as server:
            rounds = []
            for picture in (drawing("ellipse", colour, (512, 512)) for colour in COLOURS):
                answers, seconds = zip(
                    timed(ours, picture, server),
                    timed(ours, picture, server),
                    timed(theirs, picture, settings),
                    strict=True,
                )
                assert len({answer.strip() for answer in answers}) == 1, answers
                rounds.append(seconds)
        first, again, peer = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {first:.2f} s, and {again:.2f} s when asked again; transformers {peer:.2f} s")


if __name__ == "__main__":
    main()
