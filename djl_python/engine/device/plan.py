"""A step as plain arrays. It shares nothing with the sequences, so it can wait in a queue or go to another rank."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.kernels.attention import BLOCK_TOKENS
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.lora import Lora
from djl_python.engine.sampler import Edits, Row
from djl_python.engine.sequence import Chunk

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


class Draws(NamedTuple):
    """What to pick from the logits, with an entry for each pick."""

    settings: NDArray[np.float64]  # in the columns of `kernels.sampling`
    given: Integers  # the token to score inside a prompt, else -1
    edits: dict[int, Edits]
    masks: dict[int, bytes]
    alternatives: int  # how many of the best tokens to list
    keeps_logits: bool


class Plan(NamedTuple):
    layout: Layout[Integers]
    feeds: Integers | None  # for each row, the pick of the step before that is its token
    runs: list[tuple[bytes | None, int]]  # an adapter's digest and a count of rows
    adapters: dict[bytes, Lora | None]  # all to keep. None stands for one that an earlier plan brought.
    pictures: list[tuple[Integers, Floats]]


def lay_out(chunks: list[Chunk], span_rows: int) -> Layout[Integers]:
    columns: list[list[int]] = [[] for _ in Layout._fields]
    tokens, positions, slots, decodes, prefills, logit_rows, tables = columns
    for chunk in chunks:
        first, end, blocks = len(tokens), len(tokens) + chunk.rows, chunk.sequence.blocks
        tokens += chunk.tokens or [0]  # one that is not yet read
        positions += (own := range(chunk.start, chunk.start + chunk.rows))
        slots += [blocks[position // BLOCK_TOKENS] * BLOCK_TOKENS + position % BLOCK_TOKENS for position in own]
        for row in range(first, end, span_rows):
            (decodes if chunk.rows == 1 else prefills).extend((row, min(span_rows, end - row), len(tables)))
        logit_rows += range(end - len(chunk.logit_positions), end)
        tables += blocks
    layout = Layout(*(np.array(column, np.int64) for column in columns))
    return layout._replace(slots=layout.slots + BLOCK_TOKENS, tables=layout.tables + 1)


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


def draws_for(rows: list[Row]) -> Draws:
    answers = {index: row for index, row in enumerate(rows) if not row.in_prompt}
    return Draws(
        settings=np.array([row.settings for row in rows], np.float64),
        given=np.array([row.sequence.tokens[row.position] if row.in_prompt else -1 for row in rows], np.int64),
        edits={index: row.edits() for index, row in answers.items() if row.is_adjusted},
        masks={index: row.sequence.constraint.allowed() for index, row in answers.items() if row.sequence.constraint},
        alternatives=max((row.alternatives for row in rows), default=0),
        keeps_logits=any(row.sequence.request.keeps_logits for row in rows),
    )
