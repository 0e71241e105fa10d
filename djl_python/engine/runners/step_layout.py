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
from djl_python.engine.sequence import Chunk
from djl_python.engine.weights.lora import Factors, LinearShape, Lora


def lay_out(chunks: list[Chunk], span_rows: int) -> PagedBatch:
    """A span is rows that attend together, at most `span_rows` of them."""
    columns: list[list[int]] = [[] for _ in PagedBatch._fields]
    tokens, positions, table_starts, tables, spans, lengths, logit_rows = columns
    for chunk in chunks:
        first_row = len(tokens)
        tokens += chunk.tokens or [0]  # a step that runs ahead has not read its token yet
        positions += range(chunk.start, chunk.start + len(tokens) - first_row)
        table_starts += [len(tables)] * (len(tokens) - first_row)
        tables += chunk.sequence.blocks
        for first in range(first_row, len(tokens), span_rows):
            spans += first, min(first + span_rows, len(tokens))
            lengths.append(positions[-1] + 1)
        logit_rows += range(len(tokens) - len(chunk.logit_positions), len(tokens))
    batch = PagedBatch(*(np.array(column, np.int64) for column in columns))
    return batch._replace(spans=batch.spans.reshape(-1, 2))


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
