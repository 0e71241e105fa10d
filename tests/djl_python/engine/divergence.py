"""A model's rounded forms against a reference, on real text."""

import contextlib
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import round_up
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.settings import Options
from protocol.system.resources import cpu_budget
from protocol.tokenizer.tokenizer import Tokenizer
from protocol.wire.generation import GenerationRequest


class Comparison(NamedTuple):
    packed_bytes: int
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


def compare(reference, others, text, passages, length):
    """`others` are each a folder and its options. The passages are spread evenly over the text."""
    ids, others = Tokenizer((reference / "tokenizer.json").read_bytes()).encode(text), list(others)
    assert len(ids) > passages * (length + 1), "the text is too short"
    sizes, measures = {"max_rolling_batch_prefill_tokens": length, "max_model_len": length}, [[] for _ in others]
    with contextlib.closing(ThreadPool(cpu_budget())) as thread_pool:
        first, *runners = (
            KernelRunner.load(Checkpoint(folder), Options.parse(sizes | options), thread_pool, lambda _: None)
            for folder, options in [(reference, {}), *others]
        )
        for start in range(0, len(ids) // passages * passages, len(ids) // passages):
            exact, following = logprobs(first, ids[start:][:length]), (np.arange(length), ids[start + 1 :][:length])
            for runner, own in zip(runners, measures, strict=True):
                rounded = logprobs(runner, ids[start:][:length])
                divergence, agreement = (np.exp(exact) * (exact - rounded)).sum(1), exact.argmax(1) == rounded.argmax(1)
                own.append([divergence, agreement, exact[following], rounded[following]])
    means = np.mean(measures, (1, 3)).tolist()
    return [
        Comparison(runner.packed_bytes, divergence, agreement, tuple(np.exp(np.negative(likelihoods)).tolist()))
        for runner, (divergence, agreement, *likelihoods) in zip(runners, means, strict=True)
    ]
