"""Models beyond Llama on the kernels: what they cost to start, and a hybrid's speed against transformers.

    .venv/bin/python -m benchmarks.families [memory] [hybrid] [FILE.gguf ...]

Run it on an idle Linux machine with 16 GB of memory.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.comparison import client
from benchmarks.comparison.limit import Machine
from benchmarks.comparison.workloads import NO_GUESSES, WARM_UP, WORKLOADS
from benchmarks.footprint import megabytes
from protocol.system.resources import cpu_budget
from tests.support import GRANITE, GRANITE_EXPERTS, SMOL, SMOL_3B, Server, model_folder

TRAINED = GRANITE, GRANITE_EXPERTS, SMOL_3B
INT8 = {"option.quantize": "int8"}
# Qwen3.5's heads and pattern of layers, narrower and under SmolLM2's vocabulary.
HYBRID = {"vocab_size": 49152, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 24}
HYBRID |= {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def peak_megabytes(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def start_and_measure(folder, settings, cache):
    began = time.perf_counter()
    with Server(folder, settings=settings, env={"ROLLSERVE_CACHE_DIR": cache}) as server:
        seconds, processes = time.perf_counter() - began, [psutil.Process(server.process.pid), *server.workers]
        client.rate(server, WARM_UP)
        packed = sum(path.lstat().st_size for path in Path(cache).glob("weights/*/*")) / 1e6
        sizes = packed, megabytes(processes), sum(map(peak_megabytes, processes))
    return "{:.1f} s; {:.0f} MB packed, {:.0f} in use, {:.0f} at the peak".format(seconds, *sizes)


def start_twice(model, settings=None):
    with tempfile.TemporaryDirectory() as cache:
        for start in ("first", "warm"):
            print(f"  {settings or model}, {start} start: {start_and_measure(model, settings, cache)}", flush=True)


def memory():
    for folder, model in zip(map(model_folder, TRAINED), TRAINED, strict=True):
        print(f"{model}: {sum(path.stat().st_size for path in folder.glob('*.safetensors')) / 1e6:.0f} MB")
        for settings in ({}, INT8):
            start_twice(folder, settings)


def rate_of_generate(model, workload):
    """Each round of clients is one batch, and all its prompts have one length."""
    ids, start = torch.randint(100, 1000, (workload.clients, workload.own_words)), time.perf_counter()
    length = {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens}
    model.generate(ids, attention_mask=torch.ones_like(ids), **length, do_sample=False, pad_token_id=0)
    return workload.clients * workload.new_tokens / (time.perf_counter() - start)


def hybrid():
    torch.manual_seed(0)
    torch.set_num_threads(cpu_budget())
    config = transformers.AutoConfig.for_model("qwen3_5_text", **HYBRID)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(folder := Path(scratch, "hybrid"))
        for name in ("tokenizer_config.json", "tokenizer.json"):
            shutil.copy(model_folder(SMOL) / name, folder)
        rate_of_generate(model.eval().float(), WARM_UP)
        with Server(folder, settings=NO_GUESSES) as exact, Server(folder, settings=NO_GUESSES | INT8) as rounded:
            for name in ("solo", "team"):
                machine, peer = Machine.measure(), rate_of_generate(model, WORKLOADS[name])
                for bits, server in ((16, exact), (8, rounded)):
                    ours, limit = client.rate(server, WORKLOADS[name]), machine.rate(folder, bits, WORKLOADS[name])
                    shares = f"{ours / peer:.2f} times transformers, {ours / limit:.0%} of the limit"
                    print(f"{name}, {bits} bits: {ours:.1f} tokens/s, {shares}", flush=True)


if __name__ == "__main__":
    parts = {"memory": memory, "hybrid": hybrid}
    for part in sys.argv[1:] or parts:
        parts[part]() if part in parts else start_twice(Path(part).absolute())
