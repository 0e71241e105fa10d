"""A decoder on our CPU kernels: its description becomes a program, which each step runs in one call."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

import numba
import numpy as np

from djl_python.engine.kernels import attention, decoder
from djl_python.engine.kernels.attention import BLOCK_TOKENS
from djl_python.engine.kernels.closures import bind, holding
from djl_python.engine.kernels.compiler import specialize
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.operations.rowwise import EMBEDDED
from djl_python.engine.kernels.thread_pool import ANY_THREAD, ThreadPool
from djl_python.engine.models import gguf
from djl_python.engine.models.description import Decoder, find_all
from djl_python.engine.models.families import describe
from djl_python.engine.models.tensor_names import rename
from djl_python.engine.models.vision_language import decoder_module
from djl_python.engine.program.builder import Builder, KernelCall, Limits
from djl_python.engine.program.lowering import lower_decoder
from djl_python.engine.runner import Runner
from djl_python.engine.runners import step_layout
from djl_python.engine.runners.recipes import choose_recipe
from djl_python.engine.runners.step_layout import NO_ADAPTERS, AdapterSites, SiteModule
from djl_python.engine.sequence import Chunk, TokenSequence
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.linear import Linear
from djl_python.engine.weights.lora import LinearShape
from djl_python.engine.weights.packing import Packer
from djl_python.engine.weights.quantization_config import Quantization
from djl_python.engine.weights.quantized import join_layers
from djl_python.engine.weights.tensors import Weight
from djl_python.progress import Report
from protocol.config.settings import Options
from protocol.errors import shorten

logger = logging.getLogger(__name__)

_NO_STEP = decoder.DecoderStep(
    0,
    step_layout.lay_out([], 1),
    step_layout.lay_out_windows([]),
    step_layout.lay_out_states([]),
    NO_ADAPTERS,
    np.zeros((0, 0), np.float32),
)
_OPERATION_TYPES = numba.typeof(ANY_THREAD), numba.typeof(_NO_STEP)


class KernelRunner(Runner):
    name = "CPU kernels"
    shares_blocks = True
    splits_prompts = True

    def __init__(self, checkpoint: Checkpoint, options: Options, thread_pool: ThreadPool, report: Report) -> None:
        """Raises Unsupported. As in transformers, the config says which tensors count."""
        model, family, unheeded, quantization = describe(checkpoint.config, options)
        if unheeded:
            logger.warning("The kernels ignore %s in config.json", shorten(", ".join(unheeded), 200))
        inside_vision = decoder_module(checkpoint.config)
        tensors = rename(_list_weights(checkpoint, quantization), family.renames, model)
        packer = Packer(tensors, report, f"int{options.rounded_bits}" if options.rounded_bits else "exact")
        self.model = model = _tie_embeddings(model, packer, warns=not inside_vision)
        matrices = packer.pack(find_all(Linear, model), choose_recipe(model, options.rounded_bits))
        self.packed_bytes = packer.packed_bytes

        report("Loading kernels (the first start compiles them)")
        step_tokens, context = options.max_rolling_batch_prefill_tokens, options.max_model_len or model.context_length
        limits = Limits(step_tokens, thread_pool.size, widest_window=context - attention.STRETCH - step_tokens)
        build = Builder(packer, matrices, limits)
        self._hidden, self._operations = lower_decoder(build, model), build.finish()
        if ignored := sorted({tensors[name].name for name in tensors.keys() - packer.used}):
            logger.warning("config.json has no place for %d of the tensors, such as %s", len(ignored), ignored[0])

        self._threads = thread_pool
        self._span_rows = max(1, attention.SPAN_ROWS // build.group)
        self._sites = AdapterSites(
            [_site(each, inside_vision or family.module) for each in build.sites], thread_pool.size
        )
        self.pages, self.window = build.pages, build.window
        self.window_memory = build.window_pages if build.window else None
        self.state_memory = build.states if build.states.block_bytes else None
        self.adaptable = self._sites.shapes
        self.vocab_size, self.context_length = model.head.outputs, model.context_length
        self.kv_bytes_per_token = build.pages.block_bytes // BLOCK_TOKENS

    @property
    def progress(self) -> int:
        return self._threads.tasks_done

    def reserve(self, blocks: int) -> None:
        self.pages.reserve(blocks)
        self._body, self._tail = map(_link, self._operations)
        self._forward = specialize(decoder.forward, ANY_THREAD, self._body, _NO_STEP, self._tail, _NO_STEP)

    def give_back(self, block: int) -> None:
        self.pages.give_back(block)

    def fork(self, leader: TokenSequence, follower: TokenSequence) -> None:
        self.pages.copy_unshared(leader.blocks, follower.blocks, leader.num_computed)

    def forward(self, chunks: list[Chunk], logits: Floats) -> None:
        step = logit_step = self._lay_out(chunks, logits)
        for rows, embeddings in step_layout.image_rows(chunks):
            step.batch.tokens[rows], self._hidden[rows, : self.model.embedding.inputs] = EMBEDDED, embeddings
        if len(logits) < step.rows:
            logit_step = self._lay_out(
                [replace(each, start=each.first_logit) for each in chunks if each.logit_positions], logits
            )
        if self.state_memory:
            step = step._replace(states=step_layout.lay_out_states(chunks))
        self._threads.run(self._forward, self._body, step, self._tail, logit_step)

    def _lay_out(self, chunks: list[Chunk], logits: Floats) -> decoder.DecoderStep:
        batch = step_layout.lay_out(chunks, self._span_rows)
        window_tables = step_layout.lay_out_windows(chunks) if self.window_memory else batch.tables
        adapters = self._sites.lay_out((chunk.sequence.lora, chunk.rows) for chunk in chunks)
        return decoder.DecoderStep(len(batch.tokens), batch, window_tables, _NO_STEP.states, adapters, logits)


def _list_weights(checkpoint: Checkpoint, quantization: Quantization | None) -> Mapping[str, Weight]:
    if checkpoint.gguf_parts:
        return gguf.read_tensors(checkpoint.gguf_parts)
    return join_layers(checkpoint.tensors, quantization) if quantization else checkpoint.tensors


def _tie_embeddings(model: Decoder, packer: Packer, warns: bool) -> Decoder:
    """Tied ones may be saved under either name, and two that differ are not tied after all."""
    if not model.ties_embeddings:
        return model
    both = {each.modules[0].name: each for each in (model.embedding, model.head)}
    saved = [name for name in both if packer.has(f"{name}.weight")]
    if len(saved) < 2 or packer.are_equal(saved, model.head.outputs, model.head.inputs):
        table = both[saved[0]] if saved else model.embedding
        return replace(model, embedding=table, head=table)
    if warns:
        logger.warning("config.json has tie_word_embeddings, but lm_head.weight differs, so it is used as it is")
    return model


def _site(linear: Linear, prefix: str) -> list[SiteModule]:
    columns = accumulate((module.outputs for module in linear.modules), initial=0)
    return [
        SiteModule(f"{prefix}.{module.name}", LinearShape(module.outputs, linear.inputs), column, module.order)
        for module, column in zip(linear.modules, columns, strict=False)
    ]


def _link(operations: list[KernelCall]) -> Integers:
    closures = [
        bind(kernel, record._replace(cache=find_cache()) if find_cache else record, _OPERATION_TYPES)
        for kernel, record, find_cache in operations
    ]
    return holding([closure.ctypes.data for closure in closures], closures)
