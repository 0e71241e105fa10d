"""The engine's side of the device: chunks and rows become plans for the ranks, whose results become sampled tokens."""

import dataclasses
import gc
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from djl_python.engine.errors import Unsupported
from djl_python.engine.executor import StepOutput
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.runners.device.followers import Followers
from djl_python.engine.runners.device.plan import StepPlan, lay_out_for_device, sampling_inputs
from djl_python.engine.runners.device.rank import Rank
from djl_python.engine.runners.device.transfers import Download
from djl_python.engine.runners.step_layout import image_rows
from djl_python.engine.runners.transformers.model import TorchRunner
from djl_python.engine.sampler import MIN_LOGPROB, SampledToken, SampleRow
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.weights.lora import Lora
from protocol.errors import LoadError
from protocol.wire.generation import GenerationRequest, Sampling

logger = logging.getLogger(__name__)


class DeviceRunner(TorchRunner):
    """It is its own `Executor`. One thread queues steps on the device, and another waits for their tokens."""

    runs_ahead = True

    def __init__(self, rank: Rank, followers: Followers | None = None) -> None:
        """Raises Unsupported if a packed batch does not give the model's logits."""
        super().__init__(rank.model)
        self.rank, self._followers, self.kv_bytes_per_token = rank, followers, rank.kv_bytes_per_token
        self._launcher, self._reader = ThreadPoolExecutor(1, "engine"), ThreadPoolExecutor(1, "engine-reader")
        self._adapters: WeakValueDictionary[bytes, Lora] = WeakValueDictionary()  # those that the ranks have
        self._finished_at = 0.0
        self._call("adopt_kernels").result()
        try:
            rank.checker.check(self)
        except Unsupported as reason:
            if not rank.has_kernels:
                raise
            self._call("drop_kernels").result()
            rank.checker.check(self)
            logger.warning("Plain torch serves in place of the Triton kernels, since with them %s", reason)

    @property
    def name(self) -> str:
        means = "CUDA graphs" if self.rank.graphs else "Triton" if self.rank.has_kernels else "plain torch"
        return f"transformers, packed, on {self.rank.place}, with {means}"

    def gpu_room(self, step_tokens: int) -> int | None:
        """What is left after the costliest step: all of its tokens yield logits, and all are sampled from."""
        if self._call("room").result() is None:
            return None
        length = min(step_tokens, self.model.used_context)
        sampling = Sampling(temperature=1, top_p=0.5, typical_p=0.5, logit_bias={0: 1})
        sequence = TokenSequence(GenerationRequest(prompt_ids=[0] * length, max_new_tokens=1, sampling=sampling))
        sequence.blocks = [0] * -(-length // BLOCK_TOKENS)
        chunks = [Chunk(sequence, 0, length, 0)] * -(-step_tokens // length)
        try:
            self.submit(chunks, [SampleRow(sequence, length, source) for source in range(step_tokens)]).result()
        except torch.OutOfMemoryError:
            raise LoadError(
                f"The GPU has no room for a step of {step_tokens} tokens (option.max_rolling_batch_prefill_tokens)", 507
            ) from None
        room: int = self._call("room").result()
        return room

    def reserve(self, blocks: int) -> None:
        try:
            self._call("reserve", blocks).result()
        except torch.OutOfMemoryError:
            raise LoadError(
                f"The GPU has no room for {blocks * BLOCK_TOKENS} tokens (option.kv_cache_tokens)", 507
            ) from None

    def prepare(self, most_sequences: int, context: int) -> None:
        self._call("capture", most_sequences, context).result()

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> None:
        index, filled = divmod(leader.num_computed, BLOCK_TOKENS)
        if filled:
            self._call("copy_block", leader.blocks[index], follower.blocks[index]).result()

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        logits[:, : self.vocab_size] = self._call("compute", self._plan(chunks)).result().float().cpu().numpy()

    def submit(self, chunks: list[Chunk], rows: list[SampleRow], feeds: list[int] | None = None) -> Future[StepOutput]:
        return self._reader.submit(
            self._read, self._call("step", self._plan(chunks, feeds), sampling_inputs(rows)), rows, time.perf_counter()
        )

    def close(self) -> None:
        self._reader.shutdown()
        self._launcher.shutdown()
        if self._followers:
            self.rank.graphs = None  # NCCL would wait for ever for the graphs that use it
            gc.collect()
            self._followers.close()

    def _call(self, method: str, *arguments: Any) -> Future[Any]:
        """Of every rank."""

        @torch.inference_mode()
        def call() -> Any:
            try:
                if self._followers:
                    self._followers.tell(method, *arguments)
                return getattr(self.rank, method)(*arguments)
            except Exception as error:
                if self._followers:  # they would wait for us in the middle of a pass
                    self._followers.abort(f"Rank 0 failed with {error!r}")
                raise

        return self._launcher.submit(call)

    def _plan(self, chunks: list[Chunk], feeds: list[int] | None = None) -> StepPlan:
        adapters: dict[bytes, Lora | None] = dict.fromkeys(self._adapters)
        for lora in (chunk.sequence.lora for chunk in chunks):
            if lora and lora.digest not in adapters:
                # The ranks hold a copy, so ours goes when the engine is done with it, and theirs with the next plan.
                self._adapters[lora.digest], adapters[lora.digest] = lora, dataclasses.replace(lora)
        return StepPlan(
            layout=lay_out_for_device(chunks, self.rank.span_rows),
            feeds=None if feeds is None else np.array(feeds, np.int64),
            runs=[(chunk.sequence.lora.digest if chunk.sequence.lora else None, chunk.rows) for chunk in chunks],
            adapters=adapters,
            images=list(image_rows(chunks)),
        )

    def _read(self, launched: Future[Download | None], rows: list[SampleRow], submitted_at: float) -> StepOutput:
        samples = read_samples(download, rows) if (download := launched.result()) else []
        began, self._finished_at = max(submitted_at, self._finished_at), time.perf_counter()
        return StepOutput(samples, self._finished_at - began)


def read_samples(download: Download, rows: list[SampleRow]) -> list[SampledToken | None]:
    *columns, logits = download.wait()
    samples: list[SampledToken | None] = []
    for row, kept, token, logprob, *best in zip(rows, logits, *(each.tolist() for each in columns), strict=True):
        top = _list_best(row, *best) if row.alternatives and token >= 0 else []
        own_logits = kept.copy() if row.sequence.request.keeps_logits else None
        samples.append(SampledToken(token, max(logprob, MIN_LOGPROB), top, own_logits) if token >= 0 else None)
    return samples


def _list_best(row: SampleRow, tokens: list[int], logprobs: list[float]) -> list[tuple[int, float]]:
    best = sorted(zip(tokens, logprobs, strict=True), key=lambda pair: (-pair[1], pair[0]))[: row.alternatives]
    if row.is_filtered:  # what was ruled out is not listed, and a tie is not broken
        least = best[: row.sequence.request.top_logprobs][-1][1]
        best = [(token, logprob) for token, logprob in best if logprob >= least and logprob > -np.inf]
    return [(token, max(logprob, MIN_LOGPROB)) for token, logprob in best]
