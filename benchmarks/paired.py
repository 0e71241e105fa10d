"""A small cost, timed on one engine that has a feature on and off in turn. Two servers differ by more than that."""

import random
import statistics
import time

from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine.models import generate


def compare_in_pairs(name, engine, switch, workload, pairs):
    """`switch` takes whether the feature is to be on. Each run is one request from each of the workload's clients."""

    def run(is_on):
        switch(is_on)
        fields = {
            "max_new_tokens": workload.new_tokens,
            "ignore_eos": True,
            "sampling": Sampling(temperature=1, top_k=40),
        }
        prompts = (random.choices(range(100, 9000), k=workload.own_words) for _ in range(workload.clients))
        requests, start = [GenerationRequest(prompt_ids=ids, **fields) for ids in prompts], time.perf_counter()
        generate(engine, requests)
        return time.perf_counter() - start

    run(True)
    times = [{is_on: run(is_on) for is_on in (True, False)[:: -1 if pair % 2 else 1]} for pair in range(pairs)]
    low, middle, high = statistics.quantiles(each[False] / each[True] for each in times)
    print(
        f"{name}: {middle:.3f} of the speed without, in {pairs} pairs; quartiles {low:.2f} and {high:.2f}", flush=True
    )
