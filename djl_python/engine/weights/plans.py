"""Which tensors make up a product, and in which form each part of it is packed."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from djl_python.engine.kernels.grouped.scheme import Scheme
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Integers
from djl_python.engine.weights.formats import Form, Geometry, geometry_of
from djl_python.engine.weights.linear import Linear, Module
from djl_python.engine.weights.tensors import Arranged, Stored, Tensor, Weight

# The form for a module of floats, if `option.quantize` changes it.
Recipe = Callable[[Linear, Module], Form | None]


class Source(NamedTuple):
    """A tensor that gives some columns of one matrix of a stack."""

    matrix: int
    tensor: Stored
    is_transposed: bool
    columns: Integers  # for each of its outputs
    form: Form
    input_order: Integers | None

    @property
    def kind(self) -> tuple[Form, bytes]:
        """Sources of one kind can share their panels."""
        keeps_order = isinstance(self.tensor.form, Scheme) and self.input_order is not None
        return self.form, _digest(self.input_order) if keeps_order else b""


class Plan(NamedTuple):
    """A run of a product's outputs that has one form."""

    linear: Linear
    first: int
    form: Form
    geometry: Geometry
    sources: list[Source]

    @property
    def widens_quantized(self) -> bool:
        return self.form == "F32" and not all(isinstance(source.tensor.form, str) for source in self.sources)

    @property
    def identity(self) -> object:
        """Whatever decides its bytes, beside the files and the code."""
        sources = [
            (each.tensor.name, each.is_transposed, _digest(each.columns), _digest(each.input_order))
            for each in self.sources
            if not each.matrix
        ]
        return (
            [module.name for module in self.linear.modules],
            self.linear.inputs,
            self.linear.count,
            self.form,
            sources,
        )


def plan(linear: Linear, find: Callable[[Linear, Module, int], Weight], recipe: Recipe) -> list[Plan]:
    """`find` gives a module's weight in one matrix of the stack."""
    for module in linear.modules:  # before an absurd size takes any memory
        find(linear, module, 0)
    sources = sorted(_list_sources(linear, find, recipe), key=lambda source: source.columns[0])
    if len({source.kind for source in sources}) == 1:
        return [_join(linear, sources, sources[0].form)]
    runs = [list(run) for _, run in itertools.groupby(sources, lambda source: source.kind)]
    ends = [max(source.columns.max() for source in run) + 1 for run in runs]
    starts = [int(min(source.columns.min() for source in run)) for run in runs]
    if starts[1:] == ends[:-1]:
        if linear.count == 1 and not linear.is_gated:
            return [_join(linear, run, run[0].form, start) for run, start in zip(runs, starts, strict=True)]
        gate, up = runs[0][0], runs[-1][0]
        are_halves = linear.is_gated and starts == [0, linear.outputs // 2] and gate.kind[1] == up.kind[1]
        if are_halves and isinstance(gate.form, Scheme) and isinstance(up.form, Scheme):
            return [_join(linear, runs[0], gate.form, 0, True), _join(linear, runs[1], up.form, starts[1], True)]
    return [_join(linear, sources, "F32")]  # which holds any mixture


def product_columns(linear: Linear) -> Iterator[tuple[Module, Integers]]:
    """For each of a module's outputs, where the product gives it."""
    start = 0
    for module in linear.modules:
        yield module, start + (np.arange(module.outputs) if module.order is None else np.argsort(module.order))
        start += module.outputs


def panel_columns(linear: Linear, outputs: Integers) -> Integers:
    """A gated panel holds `LANES` gate columns, then the matching up columns."""
    if not linear.is_gated:
        return outputs
    halves, own = np.divmod(outputs, linear.outputs // 2)
    return np.asarray(own // LANES * PANEL + own % LANES + halves * LANES)


def _list_sources(linear: Linear, find: Callable[[Linear, Module, int], Weight], recipe: Recipe) -> Iterator[Source]:
    for module, columns in product_columns(linear):
        rounded = None if linear.is_exact else recipe(linear, module)
        for matrix in range(linear.count):
            weight = find(linear, module, matrix)
            if isinstance(weight, Arranged):
                pieces, order = [(each, columns[outputs]) for each, outputs in weight.pieces], weight.input_order
            else:
                assert isinstance(weight, Stored)
                pieces, order = [(weight, columns)], None
            for tensor, own in pieces:
                form = rounded if rounded and isinstance(tensor.form, str) else tensor.form
                yield Source(matrix, tensor, linear.is_transposed and isinstance(weight, Tensor), own, form, order)


def _join(linear: Linear, sources: list[Source], form: Form, first: int = 0, is_half: bool = False) -> Plan:
    """`is_half` is for the gate or the up projection alone, whose panels are half as wide."""
    placed: dict[int, Integers] = {}  # the matrices of a stack share their columns
    for source in sources:
        if id(source.columns) not in placed:
            placed[id(source.columns)] = (
                source.columns - first if is_half else panel_columns(linear, source.columns - first)
            )
    sources = [source._replace(columns=placed[id(source.columns)], form=form) for source in sources]
    width = 1 + int(max(columns.max() for columns in placed.values()))
    order = sources[0].input_order if sources[0].kind[1] and isinstance(form, Scheme) else None
    own = form._replace(vectors=1) if is_half and isinstance(form, Scheme) else form
    return Plan(linear, first, form, geometry_of(own, linear.count, width, linear.inputs, order), sources)


def _digest(numbers: Integers | None) -> bytes:
    return b"" if numbers is None else xxhash.xxh3_64_digest(numbers.tobytes())
