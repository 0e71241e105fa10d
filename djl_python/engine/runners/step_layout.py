"""A step's chunks, as the arrays that every paged runner reads."""

import itertools
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from djl_python.engine.kernels.low_rank import TILE_ROWS, LowRank, Update
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.kernels.paged import PagedBatch
from djl_python.engine.sequence import Chunk
from djl_python.engine.weights.lora import LinearShape, Lora

NO_ADAPTERS = LowRank(np.zeros((0, 3), np.int64), np.zeros((0, 0, 0, 0), np.int64), np.zeros((0, 0, 0), np.float32))


def lay_out(chunks: list[Chunk], span_rows: int) -> PagedBatch:
    """A span is rows that attend together, at most `span_rows` of them."""

    def split(rows: range, first_result: int) -> list[int]:
        return [
            field
            for first in rows[::span_rows]
            for field in (first, min(first + span_rows, rows.stop), first_result + first - rows.start)
        ]

    columns: list[list[int]] = [[] for _ in PagedBatch._fields]
    tokens, positions, table_starts, tables, spans, logit_rows, logit_spans = columns
    for chunk in chunks:
        first_row = len(tokens)
        tokens += chunk.tokens or [0]  # a step that runs ahead has not read its token yet
        positions += range(chunk.start, chunk.start + len(tokens) - first_row)
        table_starts += [len(tables)] * (len(tokens) - first_row)
        tables += chunk.sequence.blocks
        wanted = range(len(tokens) - len(chunk.logit_positions), len(tokens))
        spans += split(range(first_row, len(tokens)), first_row)
        logit_spans += split(wanted, len(logit_rows))
        logit_rows += wanted
    return PagedBatch(*(np.array(column, np.int64) for column in columns))


def image_rows(chunks: list[Chunk]) -> Iterator[tuple[Integers, Floats]]:
    """The rows that lie in an image, and their embeddings."""
    first_row = 0
    for chunk in chunks:
        for image in chunk.sequence.images:
            first, end = np.searchsorted(image.positions, (chunk.start, chunk.end))
            if first < end:
                yield image.positions[first:end] - chunk.start + first_row, image.embeddings[first:end]
        first_row += chunk.rows


class AdapterSites:
    """The products of a model to which adapters may add."""

    def __init__(self, sites: list[dict[str, tuple[int, LinearShape]]], threads: int) -> None:
        """A site gives each module that it joins, by name: its first column and its shape."""
        self.shapes = {module: shape for site in sites for module, (_, shape) in site.items()}
        self._sites = sites
        self._threads = threads
        self._updates: WeakKeyDictionary[Lora, tuple[Integers, int]] = WeakKeyDictionary()  # with the highest rank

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
                for index, module in enumerate(filter(lora.factors.__contains__, site)):
                    entries[index] = lora.factors[module].at(site[module][0])
            self._updates[lora] = updates, lora.rank
        return self._updates[lora]


def adapter_rows(runs: Iterable[tuple[Lora | None, int]]) -> Iterator[tuple[Lora, range]]:
    """`runs` are an adapter and a count of rows, in the order of the rows. Neighbours with one adapter are joined."""
    end = 0
    for lora, group in itertools.groupby(runs, key=lambda run: run[0]):
        start, end = end, end + sum(rows for _, rows in group)
        if lora:
            yield lora, range(start, end)
