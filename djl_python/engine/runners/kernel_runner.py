"""A decoder on our CPU kernels: its description becomes a program, which each step runs in one call."""

import logging
from dataclasses import replace
from itertools import accumulate
from typing import cast

from djl_python.engine.kernels import decoder
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.operations.rowwise import EMBEDDED
from djl_python.engine.kernels.page_products import SPAN_ROWS
from djl_python.engine.kernels.pages import BLOCK_TOKENS, STRETCH, KvType
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.models.families import describe
from djl_python.engine.program.builder import Builder, Limits
from djl_python.engine.program.linking import NO_STEP, LinkedProgram
from djl_python.engine.program.lowering import Lowered, lower_decoder
from djl_python.engine.program.packed_model import PackedModel, pack_model
from djl_python.engine.runner import Runner
from djl_python.engine.runners import step_layout
from djl_python.engine.runners.step_layout import AdapterSites, SiteModule
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.linear import Linear
from djl_python.engine.weights.lora import LinearShape
from djl_python.progress import Report
from protocol.config.settings import Options

logger = logging.getLogger(__name__)


class KernelRunner(Runner):
    name = "CPU kernels"
    shares_blocks = True
    splits_prompts = True

    def __init__(self, packed: PackedModel, options: Options, thread_pool: ThreadPool) -> None:
        self.packed, self.model, self.packed_bytes = packed, packed.decoder, packed.packer.packed_bytes
        step_tokens = options.max_rolling_batch_prefill_tokens
        widest_window = (options.max_model_len or self.model.context_length) - STRETCH - step_tokens
        self.whole_image_tokens, kv_type = self.model.whole_image_tokens, cast(KvType | None, options.kv_type)
        limits = Limits(step_tokens + self.whole_image_tokens, thread_pool.size, widest_window, kv_type)
        self.lowered = self._lower(build := Builder(packed.packer, packed.matrices, limits))
        self._deep_stack = build.deep_stack
        if not packed.mtp_head and (ignored := packed.packer.unused):
            logger.warning("config.json has no place for %d of the tensors, such as %s", len(ignored), ignored[0])

        self.keeps_states = False  # in `lowered.states`, for an MTP head
        self._threads = thread_pool
        self._span_rows = max(1, SPAN_ROWS // build.group)
        self._sites = AdapterSites([_site(each, packed.module) for each in build.sites], thread_pool.size)
        self.pages, self.window = build.pages, build.window
        self.window_memory = build.window_pages if build.window else None
        self.state_memory = build.states if build.states.block_bytes else None
        self.adaptable = self._sites.shapes
        self.vocab_size, self.context_length = self.model.head.outputs, self.model.context_length
        self.kv_bytes_per_token = build.pages.block_bytes // BLOCK_TOKENS

    @classmethod
    def load(cls, checkpoint: Checkpoint, options: Options, thread_pool: ThreadPool, report: Report) -> "KernelRunner":
        """Raises Unsupported."""
        packed = pack_model(checkpoint, describe(checkpoint.config, options), options, report)
        report("Loading kernels (the first start compiles them)")
        return cls(packed, options, thread_pool)

    @property
    def progress(self) -> int:
        return self._threads.tasks_done

    def reserve(self, blocks: int) -> None:
        self.pages.reserve(blocks)
        self._program = LinkedProgram(self.lowered.program, self._threads)
        if self.packed.mtp_head or self.model.fusion:
            self._program_with_states = LinkedProgram(self.lowered.program_with_states, self._threads)

    def give_back(self, block: int) -> None:
        self.pages.give_back(block)

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> None:
        self.pages.copy_unshared(leader.blocks, follower.blocks, leader.num_computed)

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        step = logit_step = self._lay_out(chunks, logits)
        width = self.model.embedding.inputs
        self._deep_stack[: step.rows] = 0
        for rows, embeddings in step_layout.image_rows(chunks):
            step.batch.tokens[rows], self.lowered.hidden[rows, :width] = EMBEDDED, embeddings[:, :width]
            if more := embeddings.shape[1] - width:
                self._deep_stack[rows, :more] = embeddings[:, width:]
        if len(logits) < step.rows:
            logit_step = self._lay_out(
                [replace(each, start=each.first_logit) for each in chunks if each.logit_positions], logits
            )
        if self.state_memory:
            step = step._replace(states=step_layout.lay_out_states(chunks))
        (self._program_with_states if self.keeps_states else self._program).run(step, logit_step)

    def _lower(self, build: Builder) -> Lowered:
        return lower_decoder(build, self.model)

    def _lay_out(self, chunks: list[Chunk], logits: Floats) -> decoder.DecoderStep:
        batch = step_layout.lay_out(chunks, self._span_rows)
        window_tables = step_layout.lay_out_windows(chunks) if self.window_memory else batch.tables
        adapters = self._sites.lay_out((chunk.sequence.lora, chunk.rows) for chunk in chunks)
        has_grids = any(image.columns for chunk in chunks for image in chunk.sequence.images)
        rotary = step_layout.lay_out_rotary(chunks, batch) if has_grids else NO_STEP.rotary_positions
        return decoder.DecoderStep(
            len(batch.tokens), batch, window_tables, NO_STEP.source, rotary, NO_STEP.states, adapters, logits
        )


def _site(linear: Linear, prefix: str) -> list[SiteModule]:
    columns = accumulate((module.outputs for module in linear.modules), initial=0)
    return [
        SiteModule(f"{prefix}.{module.name}", LinearShape(module.outputs, linear.inputs), column, module.order)
        for module, column in zip(linear.modules, columns, strict=False)
    ]
