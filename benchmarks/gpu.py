"""Check and time the GPU path, on models with random weights. It downloads nothing, and stops after ten minutes.

    .venv/bin/python -m benchmarks.gpu [1b] [8b] [tiny]

`tiny` also runs on the CPU, to try the script itself. Each stage has a process of its own, so it finds the GPU empty.
"""

import asyncio
import json
import logging
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import tokenizers
import torch
import transformers
import uvloop

from benchmarks.comparison.client import STREAMED
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine.models import generate, greedy, open_engine
from tests.support import Server

SECONDS = 600
LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 4096}
SHAPES = {
    "1b": LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": LLAMA | {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2},
}
HAS_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if HAS_GPU else ("cpu", torch.float32)
OPTIONS = {"runner": "device", "max_rolling_batch_size": 256, "tensor_parallel_degree": 1}
MEAN_ERROR, WORST_ERROR = 0.15, 1.0  # of logprobs. In bfloat16, two orders of summing drift apart over 32 layers.
PEER_SECONDS = 120


def make_requests(seed, count, shortest, longest):
    rng = random.Random(seed)
    lengths = [(rng.randint(shortest, longest), rng.randint(shortest, longest)) for _ in range(count)]
    return [greedy([rng.choices(range(1000), k=given)], new)[0] for given, new in lengths]


CHECKED = [*greedy([[5], list(range(700))], 24), *make_requests(0, 3, 8, 40)]
WARM_UP = make_requests(1, 16, 8, 40)
CROWD = make_requests(2, 256, 100, 1024) if HAS_GPU else make_requests(2, 16, 10, 100)
CROWD_TOKENS = sum(request.max_new_tokens for request in CROWD)


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    if HAS_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def save_model(folder, shape):
    """Returns the steps a second that the memory allows: a step reads every weight but the input embeddings."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=DTYPE)
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"t{id}": id for id in range(shape["vocab_size"])}, "t0"))
    words.save(str(folder / "tokenizer.json"))
    source, target = torch.zeros(2, 2**31 if HAS_GPU else 2**27, dtype=torch.uint8, device=DEVICE)
    bandwidth = 2 * source.nbytes / min(timed(target.copy_, source) for _ in range(20))
    print(f"The memory copies at {bandwidth / 1e9:.0f} GB/s, reads and writes together")
    return bandwidth / sum(each.nbytes for part in (model.model.layers, model.lm_head) for each in part.parameters())


def run_engine(folder, ranks):
    """Returns its picks to be checked, and with one rank its rates for one stream and for the crowd."""
    logging.basicConfig(level=logging.INFO)
    with open_engine(folder, **OPTIONS | {"tensor_parallel_degree": ranks}) as engine:
        assert engine.runner.name.endswith("with CUDA graphs") or not HAS_GPU, "it fell back; see the warning"
        assert ranks == 1 or f"{ranks} ranks" in engine.runner.name
        picks = generate(engine, CHECKED)
        if ranks > 1:
            return picks
        sampling = Sampling(temperature=1, top_k=40, top_p=0.9, seed=7)
        sampled = [GenerationRequest(prompt_ids=[5], max_new_tokens=32, sampling=sampling)]
        assert generate(engine, sampled) == generate(engine, sampled), "one seed gave two answers"
        generate(engine, WARM_UP)
        solo = 256 / min(timed(generate, engine, greedy([[5] * 16], 256)) for _ in range(3))
        return picks, solo, CROWD_TOKENS / timed(generate, engine, CROWD)


def run_peer(folder, answers):
    """Checks each set of our picks against plain passes, and returns the rate of transformers' continuous batching."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPE).to(DEVICE).requires_grad_(False)
    for request, picks in (pair for each in answers for pair in zip(CHECKED, each, strict=True)):
        tokens, logprobs, *_ = zip(*picks, strict=True)
        logits = model(torch.tensor([[*request.prompt_ids, *tokens[:-1]]], device=DEVICE)).logits[0, -len(picks) :]
        rows = logits.float().log_softmax(-1).cpu()
        for theirs in (rows[range(len(picks)), tokens], rows.max(1).values):
            errors = (torch.tensor(logprobs) - theirs).abs()
            assert errors.mean() < MEAN_ERROR and errors.max() < WORST_ERROR, errors
    print("Our tokens and logprobs agree with transformers")

    def serve(manager, requests):
        deadline = time.monotonic() + PEER_SECONDS
        for request in requests:
            manager.add_request(request.prompt_ids, max_new_tokens=request.max_new_tokens, eos_token_id=-1)
        results = [manager.get_result(timeout=max(0, deadline - time.monotonic())) for _ in requests]
        if all(results):
            assert sum(len(each.generated_tokens) for each in results) == sum(each.max_new_tokens for each in requests)
        else:
            assert time.monotonic() >= deadline, "transformers failed"
            print(f"transformers was stopped after {PEER_SECONDS} s, so its rate is below the one given")

    sizes = None if HAS_GPU else transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)
    settings = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    with model.continuous_batching_context_manager(settings, timeout=1, continuous_batching_config=sizes) as manager:
        print(f"transformers attends with {model.config._attn_implementation}")
        serve(manager, WARM_UP)
        return CROWD_TOKENS / timed(serve, manager, CROWD)


async def stream_all(url, requests):
    async def stream(request):
        body = {
            "prompt": request.prompt_ids,
            "max_tokens": request.max_new_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }
        async with http.post("/v1/completions", json=body | STREAMED, raise_for_status=True) as reply:
            usage = json.loads((await reply.read()).rsplit(b"data: ", 2)[1])["usage"]
        assert usage["completion_tokens"] == request.max_new_tokens

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        await asyncio.gather(*map(stream, requests))


def rate_through_http(folder, deadline):
    settings = {f"option.{key}": value for key, value in OPTIONS.items()} | {"load_on_devices": 0}
    with Server(folder, settings=settings) as server:
        for requests in (WARM_UP, CROWD):
            start = time.monotonic()
            uvloop.run(asyncio.wait_for(stream_all(server.url, requests), deadline - start))
        return CROWD_TOKENS / (time.monotonic() - start)


def main(names):
    if not HAS_GPU and names != ["tiny"]:
        sys.exit("torch finds no GPU. Without one, only `tiny` runs.")
    deadline = time.monotonic() + SECONDS

    def apart(stage, *arguments):
        with multiprocessing.get_context("spawn").Pool(1) as process:
            return process.apply_async(stage, arguments).get(deadline - time.monotonic())

    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            limit = apart(save_model, folder := Path(scratch), SHAPES[name])
            picks, solo, crowd = apart(run_engine, folder, 1)
            print(f"{name}, one stream: {solo:.1f} tokens/s, {solo / limit:.0%} of the memory's limit (target 70%)")
            http = rate_through_http(folder, deadline)
            print(f"{name}, crowd through HTTP: {http:.0f} tokens/s, {http / crowd:.0%} of the engine's (target 90%)")
            split = [apart(run_engine, folder, 2)] if name != "8b" and torch.cuda.device_count() != 1 else []
            peer = apart(run_peer, folder, [picks, *split])
            print(f"{name}, crowd: {crowd:.0f} tokens/s against {peer:.0f}, {crowd / peer:.2f} times (target 2)")


if __name__ == "__main__":
    main(sys.argv[1:] or ["1b", "8b"])
