"""A model's int8 form against its stored one, on real text."""

import contextlib
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.attention import BLOCK_TOKENS
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import round_up
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.settings import Options
from protocol.system.resources import cpu_budget
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import GenerationRequest


class Comparison(NamedTuple):
    tokens: int
    divergence: float  # Kullback-Leibler, in nats for each token
    agreement: float
    perplexities: tuple[float, float]


def reference_prose():
    """The paragraphs of the Python language reference, each once, without its code and tables."""
    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n") if each[:1].isalpha())
    return "\n\n".join(dict.fromkeys(" ".join(each.split()) for each in paragraphs if len(each) > 200))


def logprobs(runner, ids):
    sequence = TokenSequence(GenerationRequest(prompt_ids=ids, max_new_tokens=1))
    sequence.blocks = list(range(-(-len(ids) // BLOCK_TOKENS)))
    runner.reserve(len(sequence.blocks))
    logits = np.empty((len(ids), round_up(runner.vocab_size, PANEL)), np.float32)
    runner.forward([Chunk(sequence, 0, len(ids), 0)], logits)
    logits = logits[:, : runner.vocab_size] - logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def compare_with_int8(folder, text, passages, length):
    """The passages are spread evenly over the text."""
    ids, measures = Tokenizer((folder / "tokenizer.json").read_bytes()).encode(text), []
    assert len(ids) > passages * (length + 1), "the text is too short"
    with contextlib.closing(ThreadPool(cpu_budget())) as thread_pool:
        options = {"max_rolling_batch_prefill_tokens": length, "max_model_len": length}
        runners = [
            KernelRunner(Checkpoint(folder), Options.parse(options | each), thread_pool, lambda _: None)
            for each in ({}, {"quantize": "int8"})
        ]
        for start in range(0, len(ids) // passages * passages, len(ids) // passages):
            exact, rounded = (logprobs(runner, ids[start : start + length]) for runner in runners)
            following = np.arange(length), ids[start + 1 : start + length + 1]
            divergence, agreement = (np.exp(exact) * (exact - rounded)).sum(1), exact.argmax(1) == rounded.argmax(1)
            measures.append([divergence, agreement, exact[following], rounded[following]])
    divergence, agreement, *likelihoods = np.mean(measures, (0, 2)).tolist()
    return Comparison(passages * length, divergence, agreement, tuple(np.exp(np.negative(likelihoods)).tolist()))
