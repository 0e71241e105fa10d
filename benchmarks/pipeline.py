"""The pipeline's batch against its own sequences one by one and against transformers, and its memory in a long job.

    .venv/bin/python -m benchmarks.pipeline

Run it on an idle machine.
"""

import statistics
import time

import psutil
import torch
import transformers

from djl_python.pipeline import TextGeneration
from tests.support import SMOL, model_folder

ROUNDS = 9
PROMPTS = ["Princess Peach jumped from the balcony", "Mario ran into the castle", "Luigi opened the door and"]
SAMPLING = {"max_new_tokens": 20, "min_new_tokens": 20, "do_sample": True, "top_k": 50}  # equal work on all sides


def seconds(work):
    time.sleep(0.3)  # for the last side's threads to stop spinning
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def with_transformers(folder, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")

    def generate():
        inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
        return tokenizer.batch_decode(model.generate(**inputs, num_return_sequences=4, **SAMPLING))

    return generate


def compare(pipeline, folder):
    sides = {
        "batched": lambda: pipeline(prompt=PROMPTS, generation_kwargs=SAMPLING | {"num_return_sequences": 4}),
        "one by one": lambda: [pipeline(prompt, **SAMPLING) for prompt in PROMPTS * 4],
        "transformers, float32": with_transformers(folder, torch.float32),
        "transformers, bfloat16": with_transformers(folder, torch.bfloat16),
    }
    rounds = [{name: seconds(work) for name, work in sides.items()} for _ in range(ROUNDS + 1)][1:]
    for name in sides:
        ratios = [times[name] / times["batched"] for times in rounds]
        spread = f"{statistics.median(ratios):.2f} times as long ({min(ratios):.2f} to {max(ratios):.2f})"
        print(f"{name}: {statistics.median(times[name] for times in rounds):.2f} s, {spread}")


def watch_memory(pipeline, count=10_000):
    sizes, process = [], psutil.Process()
    prompts = [f"{number} is" for number in range(count)]
    pipeline(prompts, max_new_tokens=4, min_new_tokens=4, callback=lambda _: sizes.append(process.memory_info().rss))
    peaks = [f"{max(sizes[: len(sizes) * tenths // 10]) / 1e6:.0f}" for tenths in (1, 5, 10)]
    print(f"Most MB resident after a tenth, half and all of {count} prompts: {', '.join(peaks)}")


def main():
    folder = model_folder(SMOL)
    with TextGeneration(folder, progress=False) as pipeline:
        watch_memory(pipeline)
        compare(pipeline, folder)


if __name__ == "__main__":
    main()
