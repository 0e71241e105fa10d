"""A product's matrix, described by the checkpoint's tensors that it is made of."""

from dataclasses import dataclass
from typing import NamedTuple

from djl_python.engine.kernels.memory import Integers


class Module(NamedTuple):
    """A linear layer in the checkpoint. In a stack, `{}` in its name stands for the index."""

    name: str
    outputs: int
    has_bias: bool = False
    order: Integers | None = None  # its outputs, in the order that the product gives them


@dataclass(frozen=True, eq=False)
class Linear:
    """Modules that read the same inputs. Their outputs follow one another."""

    modules: tuple[Module, ...]
    inputs: int
    count: int = 1  # of matrices in the stack
    is_gated: bool = False  # the first half of the outputs is the gate of the second
    is_transposed: bool = False  # the tensors are `[inputs, outputs]`
    is_exact: bool = False  # never quantized

    @property
    def outputs(self) -> int:
        return sum(module.outputs for module in self.modules)


def linear(name: str, inputs: int, outputs: int, has_bias: bool = False, **options: bool) -> Linear:
    """Of one module."""
    return Linear((Module(name, outputs, has_bias),), inputs, 1, **options)
