"""A step's chunks, as the arrays that every paged runner reads."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from djl_python.engine.kernels.decoder import StateBatch
from djl_python.engine.kernels.low_rank import NO_ADAPTERS, TILE_ROWS, LowRank, Update
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.paged import PagedBatch
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.sequence import Chunk
from djl_python.engine.weights.lora import Factors, LinearShape, Lora


def lay_out(chunks: list[Chunk], span_rows: int) -> PagedBatch:
    """A span is rows that attend together, at most `span_rows` of them."""
    columns: list[list[int]] = [[] for _ in PagedBatch._fields]
    tokens, positions, table_starts, tables, spans, lengths, aheads, logit_rows = columns
    for chunk in chunks:
        sequence, first_row = chunk.sequence, len(tokens)
        tokens += chunk.tokens or [0]  # a step that runs ahead has not read its token yet
        rows = len(tokens) - first_row
        skipped = sequence.num_source if chunk.start >= sequence.num_source else 0  # a decoder counts from its start
        positions += range(chunk.start - skipped, chunk.start - skipped + rows)
        table_starts += [len(tables) + skipped // BLOCK_TOKENS] * rows
        tables += sequence.blocks
        for part, is_whole in _split_at(sequence.whole_runs, range(chunk.start, chunk.start + rows)):
            for first in part[::span_rows]:
                spans += (first_row + each - chunk.start for each in (first, min(first + span_rows, part.stop)))
                lengths.append(part.stop - skipped)
                aheads.append(len(part) * is_whole)
        logit_rows += range(len(tokens) - len(chunk.logit_positions), len(tokens))
    batch = PagedBatch(*(np.array(column, np.int64) for column in columns))
    return batch._replace(spans=batch.spans.reshape(-1, 2))


def _split_at(runs: list[range], positions: range) -> Iterator[tuple[range, bool]]:
    """Its parts, and whether each lies in one of the runs. They may be empty."""
    start = positions.start
    for run in runs:
        if run.start < positions.stop and start < run.stop:
            yield range(start, run.start), False
            yield range(max(start, run.start), start := run.stop), True
    yield range(start, positions.stop), False


def lay_out_source(chunks: list[Chunk], batch: PagedBatch) -> PagedBatch:
    sizes = [
        (len(chunk.sequence.source.states), chunk.sequence.num_source) for chunk in chunks if chunk.sequence.source
    ]
    lengths, skipped = np.repeat(sizes, [chunk.rows for chunk in chunks], 0).T
    table_starts = batch.table_starts - skipped // BLOCK_TOKENS
    return batch._replace(positions=lengths - 1, table_starts=table_starts, lengths=lengths[batch.spans[:, 0]])


def lay_out_rotary(chunks: list[Chunk], batch: PagedBatch) -> Integers:
    """M-RoPE. An image's tokens count by their rows and columns, and the text goes on after the longer of the two."""
    rotary, first_row = np.repeat(batch.positions[:, None], 3, 1), 0
    for chunk in chunks:
        rows, lag = slice(first_row, first_row := first_row + chunk.rows), 0
        for image in chunk.sequence.images:
            size, inside = len(image.positions), batch.positions[rows] - image.positions[0]
            is_in, saved = (inside >= 0) & (inside < size), size - max(image.columns, size // image.columns)
            places = np.stack([0 * inside, *np.divmod(inside, image.columns)], 1)
            rotary[rows][is_in] = image.positions[0] - lag + places[is_in]
            rotary[rows][inside >= size] -= saved
            lag += saved
    return rotary


def lay_out_windows(chunks: list[Chunk]) -> Integers:
    """The tables of the windowed layers' pool, each as long as the sequence's other one."""
    tables: list[int] = []
    for sequence in (chunk.sequence for chunk in chunks):
        first, blocks = sequence.window
        tables += ([0] * first + blocks + [0] * len(sequence.blocks))[: len(sequence.blocks)]
    return np.array(tables, np.int64)


def lay_out_states(chunks: list[Chunk]) -> StateBatch:
    runs: list[tuple[int, ...]] = []
    saves: list[tuple[int, int]] = []
    row = 0
    for chunk in chunks:
        slots, first_save = chunk.sequence.slots, len(saves)
        saves += [
            (row + length - 1 - chunk.start, slot) for length, slot in slots.saves(chunk.end, len(chunk.draft_tokens))
        ]
        runs.append((row, row + chunk.rows, slots.source if chunk.start else -1, first_save, len(saves)))
        row += chunk.rows
    return StateBatch(np.array(runs, np.int64).reshape(-1, 5), np.array(saves, np.int64).reshape(-1, 2))


def image_rows(chunks: list[Chunk]) -> Iterator[tuple[Integers, Floats]]:
    """The rows that lie in an image, and their embeddings."""
    first_row = 0
    for chunk in chunks:
        for image in chunk.sequence.images:
            first, end = np.searchsorted(image.positions, (chunk.start, chunk.end))
            if first < end:
                yield image.positions[first:end] - chunk.start + first_row, image.embeddings[first:end]
        first_row += chunk.rows


class SiteModule(NamedTuple):
    """One of the linear layers that a product joins."""

    name: str
    shape: LinearShape
    column: int = 0  # where its outputs begin
    order: Integers | None = None  # of its outputs, if the product has changed that


class AdapterSites:
    """The products of a model to which adapters may add."""

    def __init__(self, sites: list[list[SiteModule]], threads: int) -> None:
        self.shapes = {module.name: module.shape for site in sites for module in site}
        self._sites = sites
        self._threads = threads
        self._updates: WeakKeyDictionary[Lora, tuple[Integers, int]] = WeakKeyDictionary()  # with the highest rank
        self._reordered: WeakKeyDictionary[Lora, list[Factors]] = WeakKeyDictionary()  # the updates point to these

    def lay_out(self, runs: Iterable[tuple[Lora | None, int]]) -> LowRank:
        numbers: dict[Lora, int] = {}
        tiles = [
            (first, min(first + TILE_ROWS, rows.stop), numbers.setdefault(lora, len(numbers)))
            for lora, rows in adapter_rows(runs)
            for first in rows[::TILE_ROWS]
        ]
        if not tiles:
            return NO_ADAPTERS
        updates, ranks = zip(*map(self._updates_of, numbers), strict=True)
        reduced = np.empty((self._threads, TILE_ROWS, max(ranks)), np.float32)
        return LowRank(np.array(tiles, np.int64), np.stack(updates), reduced)

    def _updates_of(self, lora: Lora) -> tuple[Integers, int]:
        if lora not in self._updates:
            updates = np.zeros((len(self._sites), max(map(len, self._sites)), len(Update._fields)), np.int64)
            for site, entries in zip(self._sites, updates, strict=True):
                for index, module in enumerate(each for each in site if each.name in lora.factors):
                    factors = lora.factors[module.name]
                    if module.order is not None:
                        down, up = factors.unpack(module.shape)
                        self._reordered.setdefault(lora, []).append(factors := Factors.pack(down, up[module.order]))
                    entries[index] = factors.at(module.column)
            self._updates[lora] = updates, lora.rank
        return self._updates[lora]


def adapter_rows(runs: Iterable[tuple[Lora | None, int]]) -> Iterator[tuple[Lora, range]]:
    """`runs` are an adapter and a count of rows, in the order of the rows. Neighbours with one adapter are joined."""
    end = 0
    for lora, group in itertools.groupby(runs, key=lambda run: run[0]):
        start, end = end, end + sum(rows for _, rows in group)
        if lora:
            yield lora, range(start, end)
