"""T5, BART and Whisper on our CPU kernels. The encoder runs beside the engine's steps, as a vision tower does."""

import hashlib
import threading
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from djl_python.engine.kernels import decoder
from djl_python.engine.kernels.activations import GELU
from djl_python.engine.kernels.memory import Floats, round_up
from djl_python.engine.kernels.operations.rowwise import COPY, Runs
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.models.description import CrossAttention, Decoder, find_all
from djl_python.engine.program.builder import Builder
from djl_python.engine.program.encoder_pass import EncoderPass, in_place
from djl_python.engine.program.linking import NO_STEP, LinkedProgram
from djl_python.engine.program.lowering import Lowered, lower_source, lower_without_head
from djl_python.engine.program.packed_model import PackedModel
from djl_python.engine.runners import step_layout
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.sequence import Chunk, EncodedSource
from djl_python.engine.weights.linear import Linear
from protocol.config.settings import Options

_TAPS, _STRIDES = 3, (1, 2)  # of Whisper's convolutions


class EncoderDecoderRunner(KernelRunner):
    def __init__(self, packed: PackedModel, options: Options, thread_pool: ThreadPool) -> None:
        assert packed.decoder.encoder
        self.encoder = encoder = packed.decoder.encoder
        longest = encoder.context_length if encoder.convolutions else options.max_model_len or encoder.context_length
        self._encoder_threads, self._encoding = ThreadPool(thread_pool.size), threading.Lock()
        make = partial(EncoderPass, packed.packer, packed.matrices, thread_pool=self._encoder_threads)
        self._convolutions = [
            make(partial(_lower_convolution, each), rows=2 * longest) for each in encoder.convolutions
        ]
        self._layers = make(partial(_lower_encoder, encoder), rows=longest)
        super().__init__(packed, options, thread_pool)
        self.source_tokens, self.adaptable = round_up(longest, BLOCK_TOKENS), {}

    def encode_text(self, ids: list[int]) -> EncodedSource:
        """From any thread."""
        given = np.array(ids, np.int64)
        with self._encoding:
            self._encoder_threads.active = self._threads.active
            return EncodedSource(hashlib.sha256(given.data).digest(), ids, self._layers.run([len(ids)], given).copy())

    def encode_sound(self, frames: Floats) -> EncodedSource:
        """From any thread. `frames` are those of one window, `[frames, mel bins]`."""
        digest = hashlib.sha256(np.ascontiguousarray(frames).data).digest()
        with self._encoding:
            self._encoder_threads.active = self._threads.active
            for convolution, stride in zip(self._convolutions, _STRIDES, strict=True):
                taps = sliding_window_view(np.pad(frames, ((1, 1), (0, 0))), _TAPS, 0)[::stride]
                frames = convolution.run([len(taps)], taps.transpose(0, 2, 1).reshape(len(taps), -1))
            return EncodedSource(digest, [], self._layers.run([len(frames)], frames).copy())

    def encode_example(self) -> EncodedSource:
        if self.encoder.convolutions:
            return self.encode_sound(np.ones((2, self.encoder.convolutions[0].inputs // _TAPS), np.float32))
        return self.encode_text([self.vocab_size // 2])

    def read_cross_keys(self, layer: int, head: int) -> tuple[slice, Floats]:
        """A head's columns among its layer's queries, and the weights that make its keys of the encoder's states."""
        mixer = list(find_all(CrossAttention, self.model.layers))[layer]
        keys, size = mixer.kv.modules[0], mixer.beside.head_size
        weights = self.packed.packer.tensor(f"{keys.name}.weight", keys.outputs, mixer.kv.inputs).floats()
        return slice(head * size, (head + 1) * size), weights.reshape(-1, size, mixer.kv.inputs)[head].copy()

    def reserve(self, blocks: int) -> None:
        super().reserve(blocks)
        self._write_source = LinkedProgram(self._source_program, self._threads)

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        sources, states = [], []
        for chunk in chunks:
            assert chunk.sequence.source
            if len(own := chunk.sequence.source.states[chunk.start : chunk.end]):
                sources.append(replace(chunk, end=chunk.start + len(own)))
                states.append(own)
        if sources:
            batch = step_layout.lay_out(sources, self._span_rows)
            np.concatenate(states, out=self._encoded[: len(batch.tokens), : states[0].shape[1]])
            self._write_source.run(NO_STEP._replace(rows=len(batch.tokens), batch=batch))
        rest = [replace(chunk, start=max(chunk.start, chunk.sequence.num_source)) for chunk in chunks]
        if rest := [chunk for chunk in rest if chunk.start < chunk.end]:
            super().forward(rest, logits)
            self._keep_queries(rest)

    def _keep_queries(self, chunks: list[Chunk]) -> None:
        """By now the buffers hold the rows that yield logits."""
        places = ((chunk.sequence, position) for chunk in chunks for position in chunk.logit_positions)
        for row, (sequence, position) in enumerate(places):
            if sequence.source and (kept := sequence.source.queries) is not None:
                kept[position + 1 - sequence.num_prompt] = np.stack([each[row] for each in self._queries])

    def _lower(self, build: Builder) -> Lowered:
        lowered, self._queries = super()._lower(build), build.cross_queries
        self._source_program, self._encoded = lower_source(build, self.model)
        return lowered

    def _lay_out(self, chunks: list[Chunk], logits: Floats) -> decoder.DecoderStep:
        step = super()._lay_out(chunks, logits)
        return step._replace(source=step_layout.lay_out_source(chunks, step.batch)) if chunks else step


def _lower_encoder(encoder: Decoder, build: Builder) -> tuple[Floats, Floats]:
    return in_place(lower_without_head(build, encoder), encoder.embedding.inputs)


def _lower_convolution(taps: Linear, build: Builder) -> tuple[Floats, Floats]:
    inputs = build.rows("taps", taps.inputs)
    outputs = build.project(taps, inputs, build.rows("frames", taps.outputs), is_adaptable=False)
    build.combine(COPY, Runs(outputs), Runs(outputs), taps.outputs, activation=GELU)
    return inputs, outputs[:, : taps.outputs]
