"""A step as plain arrays. It shares nothing with the sequences, so it can wait in a queue or go to another rank."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.runners.step_layout import lay_out
from djl_python.engine.sampler import Edits, SampleRow
from djl_python.engine.sequence import Chunk
from djl_python.engine.weights.lora import Lora

Array = TypeVar("Array")

SPARE_BLOCK = 0  # of the pages, for rows that only fill a graph. The pool's blocks follow it.
SPAN_FIELDS = 3  # its first row, its count of rows, and where its block table begins in `tables`


class Layout(NamedTuple, Generic[Array]):
    """The step's tokens, one to a row, sequence after sequence. A span is rows that attend together."""

    tokens: Array
    positions: Array
    slots: Array  # where each row's key and value go
    decodes: Array  # spans of one row
    prefills: Array  # the other spans
    logit_rows: Array
    tables: Array


class SamplingInputs(NamedTuple):
    """What to sample from the logits, with an entry for each token."""

    settings: NDArray[np.float64]  # in the columns of `kernels.sampling`
    given: Integers  # the token to score inside a prompt, else -1
    edits: dict[int, Edits]
    masks: dict[int, bytes]
    alternatives: int  # how many of the best tokens to list
    keeps_logits: bool


class StepPlan(NamedTuple):
    layout: Layout[Integers]
    feeds: Integers | None  # for each row, the sample of the step before that is its token
    runs: list[tuple[bytes | None, int]]  # an adapter's digest and a count of rows
    adapters: dict[bytes, Lora | None]  # all to keep. None stands for one that an earlier plan brought.
    images: list[tuple[Integers, Floats]]


def lay_out_for_device(chunks: list[Chunk], span_rows: int) -> Layout[Integers]:
    batch = lay_out(chunks, span_rows)
    tables, (firsts, ends) = batch.tables + 1, batch.spans.T
    blocks, offsets = np.divmod(batch.positions, BLOCK_TOKENS)
    spans = np.stack([firsts, ends - firsts, batch.table_starts[firsts]], 1)
    decodes = np.bincount(batch.table_starts)[spans[:, 2]] == 1  # the only row of its sequence
    slots = tables[batch.table_starts + blocks] * BLOCK_TOKENS + offsets
    return Layout(
        batch.tokens, batch.positions, slots, spans[decodes].ravel(), spans[~decodes].ravel(), batch.logit_rows, tables
    )


def pad(layout: Layout[Integers], size: int) -> Layout[Integers]:
    """Fill a step of decodes up to `size` rows, which attend to the spare block alone."""
    extra = np.arange(len(layout.tokens), size)
    spans = np.stack([extra, np.ones_like(extra), np.full_like(extra, len(layout.tables))], 1)
    tokens, positions, slots = (np.concatenate([column, np.zeros_like(extra)]) for column in layout[:3])
    return Layout(
        tokens,
        positions,
        slots,
        decodes=np.concatenate([layout.decodes, spans.ravel()]),
        prefills=layout.prefills,
        logit_rows=np.arange(size),
        tables=np.append(layout.tables, SPARE_BLOCK),
    )


def sampling_inputs(rows: list[SampleRow]) -> SamplingInputs:
    answers = {index: row for index, row in enumerate(rows) if not row.in_prompt}
    return SamplingInputs(
        settings=np.array([row.settings for row in rows], np.float64),
        given=np.array([row.sequence.tokens[row.position] if row.in_prompt else -1 for row in rows], np.int64),
        edits={index: row.edits() for index, row in answers.items() if row.is_adjusted},
        masks={
            index: row.sequence.constraint.allowed(row.draft_tokens)
            for index, row in answers.items()
            if row.sequence.constraint
        },
        alternatives=max((row.alternatives for row in rows), default=0),
        keeps_logits=any(row.sequence.request.keeps_logits for row in rows),
    )
