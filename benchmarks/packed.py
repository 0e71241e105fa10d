"""The packed runner against transformers' own server and its plain `generate`, on distilgpt2.

    .venv/bin/python -m benchmarks.packed

The three take turns. Run it on an idle machine.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import torch
import transformers

from benchmarks.comparison.client import rate
from benchmarks.comparison.report import print_ratio
from benchmarks.comparison.workloads import NO_GUESSES, WORKLOADS
from tests.support import GPT2, Server, model_folder, wait_until

ROUNDS = 5


@contextlib.contextmanager
def peer_server(folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = Path(sys.executable).with_name("transformers"), "serve", folder, "--continuous-batching", *flags
    options = "--host", "127.0.0.1", "--port", str(port), "--log-level", "error"
    process = subprocess.Popen(
        [*command, *options], stdout=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )

    def is_up():
        assert process.poll() is None, "transformers serve has exited"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    try:
        url = f"http://127.0.0.1:{port}"
        wait_until(is_up, 240)
        yield SimpleNamespace(url=url)
    finally:
        process.terminate()  # it has processes of its own to end
        process.wait(60)


def rate_of_generate(model, tokenizer, workload):
    start = time.perf_counter()
    for prompt in workload.prompts():
        length = {"min_new_tokens": workload.new_tokens, "max_new_tokens": workload.new_tokens}
        model.generate(**tokenizer(prompt, return_tensors="pt"), **length, do_sample=False, pad_token_id=0)
    return workload.tokens / (time.perf_counter() - start)


def main(peer_flags):
    folder, solo, crowd = str(model_folder(GPT2)), WORKLOADS["solo"], WORKLOADS["crowd"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rate_of_generate(model, tokenizer, solo._replace(requests=1))
    with Server(folder, settings=NO_GUESSES | {"option.runner": "packed"}) as ours:
        assert "transformers, packed" in ours.log
        print_ratio("solo", [(rate(ours, solo), rate_of_generate(model, tokenizer, solo)) for _ in range(ROUNDS)])
        with peer_server(folder, *peer_flags) as peer:
            greedy = {"model": folder, "temperature": 0}
            print_ratio("crowd", [(rate(ours, crowd), rate(peer, crowd, [greedy])) for _ in range(ROUNDS)])


if __name__ == "__main__":
    main(sys.argv[1:])
