"""One device's part of the model and of the pages. Every rank gets the same calls in the same order."""

import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed

from djl_python.engine.kernels.memory import Integers
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.runners.device import plain_attention
from djl_python.engine.runners.device.graphs import Graphs, cuda_recorder
from djl_python.engine.runners.device.placement import Placement
from djl_python.engine.runners.device.plan import Layout, SamplingInputs, StepPlan
from djl_python.engine.runners.device.sampling import sample
from djl_python.engine.runners.device.transfers import Download, upload, upload_layout
from djl_python.engine.runners.transformers.attention_interface import AttentionCall, attending
from djl_python.engine.runners.transformers.batching_check import BatchingCheck, survey_attention
from djl_python.engine.runners.transformers.model import NO_EXTRAS, Extras, TorchModel
from djl_python.engine.weights.lora import Lora
from protocol.errors import shorten

logger = logging.getLogger(__name__)


class _Pages(NamedTuple):
    """Of one layer: `[slots, KV heads, head size]`."""

    keys: torch.Tensor
    values: torch.Tensor


class Rank:
    """All of its methods need torch's inference mode."""

    def __init__(self, placement: Placement, model: TorchModel, checker: BatchingCheck, ranks: int) -> None:
        """Raises Unsupported if pages cannot hold the model's state."""
        self.model, self.checker = model, checker
        self.span_rows = plain_attention.SPAN_ROWS
        self.graphs: Graphs | None = None
        self.place = f"{ranks} ranks on {placement}" if ranks > 1 else str(placement)
        self._placement, self._device, self._ranks = placement, placement.device, ranks
        self._layers = survey_attention(model)
        own_bytes = sum(call.keys[0, :, 0].nbytes + call.values[0, :, 0].nbytes for call in self._layers)
        self.kv_bytes_per_token = -self._least(-own_bytes)  # of the largest stage
        self._pages: list[_Pages] = []
        self._adapters: dict[bytes, Lora] = {}
        self._sampled: torch.Tensor | None = None  # in the latest step, unless that failed
        self._kernel: Callable[..., torch.Tensor] | None = None
        self._unfuse: Callable[[], None] = lambda: None

    @property
    def has_kernels(self) -> bool:
        return self._kernel is not None

    def adopt_kernels(self) -> None:
        if self._device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            return
        consequence = "The Triton kernels failed their check, so plain torch serves"
        if not self._succeeds_everywhere(self._install_kernels, consequence):
            self.drop_kernels()

    def drop_kernels(self) -> None:
        self._unfuse()
        self._kernel, self._unfuse, self.span_rows = None, lambda: None, plain_attention.SPAN_ROWS

    def reserve(self, blocks: int) -> None:
        self.graphs, self._pages = None, []
        slots = (blocks + 1) * BLOCK_TOKENS
        self._pages = [
            _Pages(*(each.new_empty(slots, each.shape[1], each.shape[3]) for each in (call.keys, call.values)))
            for call in self._layers
        ]

    def room(self) -> int | None:
        room = self._placement.room()
        return None if room is None else self._least(room)

    def capture(self, most_rows: int, context: int) -> None:
        """The pages must be the final ones."""
        if self._device.type == "cuda" and self._kernel and not self._placement.own.enforce_eager:
            self.capture_with(cuda_recorder(), most_rows, context)

    def capture_with(self, record: Callable[..., Any], most_rows: int, context: int) -> None:
        like_logits = self._pages[0].keys.new_empty(0, self.model.vocab_size)
        graphs = Graphs(most_rows, context // BLOCK_TOKENS + 1, like_logits)
        captures = (functools.partial(graphs.capture, size, self._forward, record) for size in reversed(graphs.sizes))
        if all(
            self._succeeds_everywhere(each, "A CUDA graph failed, so steps are launched one by one")
            for each in captures
        ):
            self.graphs = graphs

    def copy_block(self, source: int, target: int) -> None:
        for pages in self._pages:
            for blocks in (each.unflatten(0, (-1, BLOCK_TOKENS))[1:] for each in pages):
                blocks[target] = blocks[source]

    def compute(self, plan: StepPlan) -> torch.Tensor:
        """The logits. On a GPU they are only queued, like all else here."""
        self._adapters = {digest: lora or self._adapters[digest] for digest, lora in plan.adapters.items()}
        tokens, sampled, self._sampled = None, self._sampled, None
        if plan.feeds is not None:
            if sampled is None:
                raise RuntimeError("The step before this one failed")
            tokens = sampled[upload(plan.feeds, self._device)].clamp(min=0)
        runs = [(self._adapters[digest] if digest else None, rows) for digest, rows in plan.runs]
        if self.graphs and self.graphs.takes(plan.layout) and not (plan.images or any(lora for lora, _ in runs)):
            return self.graphs.replay(plan.layout, tokens)
        layout = upload_layout(plan.layout, self._device)
        layout = layout if tokens is None else layout._replace(tokens=tokens)
        return self._forward(layout, plan.layout, Extras(runs, plan.images))

    def step(self, plan: StepPlan, inputs: SamplingInputs) -> Download | None:
        """Each rank samples for itself, so the next step's tokens are on every device with no message."""
        logits = self.compute(plan)
        if not len(inputs.given):
            return None
        sampled = sample(logits, inputs)
        self._sampled = sampled.tokens
        return Download(*sampled) if self._placement.rank == 0 else None

    def _forward(
        self, layout: Layout[torch.Tensor], on_host: Layout[Integers] | None = None, extras: Extras = NO_EXTRAS
    ) -> torch.Tensor:
        def attend(remaining: Iterator[_Pages], call: AttentionCall) -> torch.Tensor:
            if self._kernel:
                return self._kernel(layout, *next(remaining), call)[None]
            assert on_host, "only the kernels run in a graph"
            return plain_attention.attend(on_host, layout, *next(remaining), call)[None]

        tokens = layout.tokens[None]
        kept = {"logits_to_keep": layout.logit_rows} if "logits_to_keep" in self.model.accepted else {}
        # Given no mask, transformers would wait for the device to learn where the sequences part.
        mask = torch.ones_like(tokens, dtype=torch.bool)
        if self.model.config.model_type == "granitemoehybrid":  # it would wait to look for padding in one of two axes
            mask = mask[None]
        inputs = {"input_ids": tokens, "position_ids": layout.positions[None], "attention_mask": mask}
        with attending(self.model.config, functools.partial(attend, iter(self._pages))):
            output = self.model.run(extras, **inputs, use_cache=False, **kept)
        logits: torch.Tensor = output.logits[0, :, : self.model.vocab_size]
        return logits if kept else logits[layout.logit_rows]

    def _install_kernels(self) -> None:
        # Imported here because Triton comes only with a CUDA build of torch.
        from djl_python.engine.runners.device import fusion, self_check, triton_attention

        is_old = self._device.type == "cuda" and torch.cuda.get_device_capability(self._device) < (8, 0)
        self.span_rows = self._least(min(triton_attention.span_rows_for(call, is_old) for call in self._layers))
        for call in {(call.keys.shape, call.values.shape, call.window): call for call in self._layers}.values():
            self_check.check_attention(call, self.span_rows)
            if self._device.type == "cuda":  # so many decodes are another kernel, which must not compile in a step
                self_check.check_attention(call, self.span_rows, [range(9, 10)] * triton_attention.FULL_GPU_PROGRAMS)
        self._kernel = functools.partial(triton_attention.attend, span_rows=self.span_rows)
        self._unfuse = fusion.fuse(self.model.module)
        torch.cuda.empty_cache()  # the weights that were joined would count as taken

    def _succeeds_everywhere(self, attempt: Callable[[], object], consequence: str) -> bool:
        try:
            attempt()
        except Exception as error:  # a compiler or a driver can raise anything
            if self._ranks > 1 and isinstance(error, torch.OutOfMemoryError):
                raise  # the others may be in the middle of a pass
            logger.warning("%s: %s", consequence, shorten(" ".join(repr(error).split()), 400))
            return bool(self._least(0))
        return bool(self._least(1))

    def _least(self, own: int) -> int:
        value = torch.tensor(own, device=self._device)
        if self._ranks > 1:
            distributed.all_reduce(value, distributed.ReduceOp.MIN)
        return int(value)
