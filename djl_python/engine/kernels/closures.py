"""A compiled function together with its first argument, which a kernel can call without knowing either.

So each function is compiled and cached once, and a model is a list of closures. In memory a closure is the function's
address, then the argument as Numba lays it out. That is one word for each number, since all are 64 bits wide.
"""

import functools
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from numba import types

from djl_python.engine.kernels.compiler import fingerprint, instruction, routine
from djl_python.engine.kernels.memory import Integers


class _Words(np.ndarray[Any, np.dtype[np.int64]]):
    owner: object


def holding(words: list[int], owner: object) -> Integers:
    """An array of addresses that keeps alive what they point to. A helper thread may start after a step has ended."""
    array = np.array(words, np.int64).view(_Words)
    array.owner = owner
    return array


def bind(function: Any, record: tuple[Any, ...], others: tuple[Any, ...]) -> Integers:
    """`function` is a kernel of `record`, then of arguments that have the Numba types `others`."""
    return holding([_compile(function, numba.typeof(record), others), *_flatten(record)], record)


@instruction
def call(_: Any, closure: Any, others: Any) -> Any:
    """Call the closure at an address. Nothing checks that `others` are what it was bound for."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kinds = types.int64, others
        pointer = context.call_conv.get_function_type(types.none, kinds).as_pointer()
        function = builder.load(builder.inttoptr(arguments[0], pointer.as_pointer()))
        context.call_conv.call_function(builder, function, types.none, kinds, arguments)

    return types.void(types.int64, others), emit


@functools.cache
def _compile(function: Any, kind: Any, others: tuple[Any, ...]) -> int:
    def read(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        record = builder.add(arguments[0], arguments[0].type(8))
        return builder.load(builder.inttoptr(record, context.get_value_type(kind).as_pointer()))

    record_of = instruction(lambda _, closure: (kind(closure), read))

    def enter(closure: int, arguments: tuple[Any, ...]) -> None:
        function(record_of(closure), *arguments)

    # Machine code from the cache is linked by name, so each needs its own.
    enter.__name__ = enter.__qualname__ = f"{function.__name__}_{fingerprint((function.__module__, kind))}"
    return routine(enter, (types.int64, types.Tuple(others)))


def _flatten(value: Any) -> Iterator[int]:
    if isinstance(value, tuple):
        for each in value:
            yield from _flatten(each)
    elif isinstance(value, np.ndarray):
        yield from (0, 0, value.size, value.itemsize, value.ctypes.data, *value.shape, *value.strides)
    elif isinstance(value, float):
        yield int(np.float64(value).view(np.int64))
    elif type(value) is int:  # a bool would be narrower
        yield value
    else:
        raise TypeError(f"a closure cannot hold a {type(value).__name__}")
