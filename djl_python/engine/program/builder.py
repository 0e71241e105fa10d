"""A program under construction: its operations, their buffers, and the steps that every kind of layer takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from djl_python.engine.kernels.activations import IDENTITY
from djl_python.engine.kernels.formats import Packed
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, allocate, allocate_rows, round_up
from djl_python.engine.kernels.operations import products, rowwise
from djl_python.engine.kernels.operations.rowwise import Runs
from djl_python.engine.kernels.pages import KvType
from djl_python.engine.kernels.projection import BLOCK_ROWS, Product
from djl_python.engine.kernels.tiles import GROUP
from djl_python.engine.models.description import Norm
from djl_python.engine.program.cache_memory import PageMemory, StateMemory
from djl_python.engine.weights.linear import Linear
from djl_python.engine.weights.packing import Packer

UNLINKED: Any = None  # as the `cache` of a record, until the pools have their sizes


class KernelCall(NamedTuple):
    kernel: Callable[..., None]
    record: Any
    find_cache: Callable[[], object] | None = None


class Program(NamedTuple):
    body: list[KernelCall]  # for all rows
    tail: list[KernelCall]  # for the rows that yield logits


class Limits(NamedTuple):
    step_tokens: int
    threads: int
    widest_window: int  # that is worth a pool of its own
    kv_type: KvType | None = None  # if the operator chose one
    keeps_pages: bool = True  # for later steps


class Builder:
    def __init__(self, packer: Packer, matrices: dict[Linear, list[Packed]], limits: Limits) -> None:
        self.packer, self.matrices, self.limits = packer, matrices, limits
        # Where inputs are rounded anyway, keys and values take 16 bits.
        is_rounded = any(part.rounding for parts in matrices.values() for part in parts)
        kv_type = limits.kv_type or ("float16" if is_rounded else "float32")
        self.pages, self.window_pages = PageMemory(kv_type, limits.keeps_pages), PageMemory(kv_type)
        self.states = StateMemory()
        self.window = 0  # the widest among `window_pages`
        self.group = 1  # the most query heads that share a KV head
        self.sites: list[Linear] = []  # where adapters may add
        self.spare = allocate(limits.threads, BLOCK_ROWS, PANEL)
        self.per_layer_inputs: Floats = np.zeros((0, 0), np.float32)
        self.deep_stack = self.per_layer_inputs  # the caller writes images' features here
        self.cross_queries: list[Floats] = []  # of each layer
        self._operations: list[KernelCall] = []
        self._shared: dict[object, Any] = {}
        self._rows: list[Floats] = []
        self._cut = 0, 0  # operations and buffers up to the last write to a cache

    def emit(self, kernel: Callable[..., None], record: Any, find_cache: Callable[[], object] | None = None) -> None:
        self._operations.append(KernelCall(kernel, record, find_cache))

    def mark_cache_write(self) -> None:
        """After the last one, only the rows that yield logits go on."""
        self._cut = len(self._operations), len(self._rows)

    def finish(self) -> Program:
        operations, buffers = self._cut
        keep = [KernelCall(rowwise.keep_logit_rows, rowwise.KeepLogitRows(rows)) for rows in self._rows[:buffers]]
        return Program(self._operations[:operations] + keep, self._operations[operations:])

    def take_all(self) -> list[KernelCall]:
        """The operations so far, for a program that wants the hidden state of every row."""
        return list(self._operations)

    def shared(self, key: object, make: Callable[[], Any]) -> Any:
        """One for all layers."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def rows(self, use: object, width: int) -> Floats:
        """A buffer for a step's tokens. It serves one width, so that its padding stays the same."""

        def make() -> Floats:
            self._rows.append(allocate_rows(self.limits.step_tokens, round_up(width, GROUP)))
            return self._rows[-1]

        rows: Floats = self.shared((use, width), make)
        return rows

    def product(self, linear: Linear, rows: int = 0) -> Product:
        """Of a gated layer or a stack, which has one part."""
        (packed,) = self.matrices[linear]
        return self._product(packed, rows)

    def floats(self, name: str, *shape: int) -> Floats:
        return self.packer.tensor(name, *shape).floats()

    def project(
        self, linear: Linear, inputs: Floats, outputs: Floats, adds: bool = False, is_adaptable: bool = True
    ) -> Floats:
        # A part's last panel may reach into the columns of the next, which then overwrites them.
        for part in self.matrices[linear]:
            self.emit(products.project, products.Project(inputs, self._product(part), outputs, part.column, int(adds)))
        if is_adaptable:
            self.add_adapters(linear, inputs, outputs)
        return outputs

    def add_adapters(self, linear: Linear, inputs: Floats, outputs: Floats, clears: bool = False) -> None:
        self.emit(products.add_adapters, products.AddAdapters(inputs, len(self.sites), outputs, int(clears)))
        self.sites.append(linear)

    def normalize(self, norm: Norm, source: Runs, target: Runs | None = None, width: int = 0) -> None:
        """In place, if there is no target."""
        weight = self.floats(norm.weight, norm.size) if norm.weight else np.ones(norm.size, np.float32)
        bias = self.packer.bias(norm.bias, norm.size) if norm.bias else np.zeros(norm.size, np.float32)
        weights, biases = (
            np.tile(each, (width or norm.size) // norm.size).reshape(-1, norm.size // norm.groups)
            for each in ((weight + norm.offset) * norm.factor, bias)
        )
        biases, target = biases if norm.is_layer_norm else biases[:0].copy(), target or source
        record = rowwise.Normalize(
            source.rows, source.column, weights, biases, norm.epsilon, target.rows, target.column
        )
        self.emit(rowwise.normalize, record)

    def normalized(self, norm: Norm | None, source: Floats, use: object) -> Floats:
        if not norm:
            return source
        self.normalize(norm, Runs(source), Runs(target := self.rows(use, norm.size)))
        return target

    def combine(
        self,
        how: int,
        source: Runs,
        target: Runs,
        width: int,
        number: float = 1,
        activation: int = IDENTITY,
        count: int = 1,
    ) -> None:
        self.emit(rowwise.combine, rowwise.Combine(how, source, target, width, float(number), activation, count))

    def scale(self, rows: Floats, width: int, factor: float) -> None:
        if factor != 1:
            self.combine(rowwise.COPY, Runs(rows), Runs(rows), width, factor)

    def _product(self, packed: Packed, rows: int = 0) -> Product:
        if not (rounding := packed.rounding):
            return Product.by(packed)
        rows = rows or self.limits.step_tokens
        return Product.by(
            packed, self.shared((rounding.encode, rounding.groups, rows), lambda: rounding.allocate(rows))
        )
