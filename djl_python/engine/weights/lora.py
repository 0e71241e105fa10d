"""A LoRA adapter's weights, laid out for the kernels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.low_rank import RANKS_AT_ONCE, Update
from djl_python.engine.kernels.memory import Floats, round_up

_CACHE_LINE_FLOATS = 16


class LinearShape(NamedTuple):
    """Of a linear layer."""

    outputs: int
    inputs: int


class Factors(NamedTuple):
    """One module's, as `Update` describes them."""

    down: Floats
    up: Floats

    @classmethod
    def pack(cls, down: Floats, up: Floats) -> "Factors":
        """The module's outputs grow by `inputs @ down.T @ up.T`."""
        rank, width = round_up(len(down), RANKS_AT_ONCE), round_up(len(up), PANEL)
        down = np.pad(down, ((0, rank - len(down)), (0, -down.shape[1] % LANES)))
        up = np.pad(up, ((0, width - len(up)), (0, rank - up.shape[1])))
        return cls(_aligned(down), _aligned(up.reshape(-1, PANEL, rank).transpose(0, 2, 1)))

    def unpack(self, shape: LinearShape) -> tuple[Floats, Floats]:
        """What `pack` was given, but for zeros that raise the rank."""
        return self.down[:, : shape.inputs], self.up.transpose(0, 2, 1).reshape(-1, len(self.down))[: shape.outputs]

    def at(self, column: int) -> Update:
        rank, depth = self.down.shape
        return Update(self.down.ctypes.data, self.up.ctypes.data, rank, depth, len(self.up), column)


@dataclass(eq=False)
class Lora:
    factors: dict[str, Factors]  # by the module's name in transformers
    digest: bytes  # of the weights. Cached blocks are named by it, so a hit never crosses versions.
    is_pinned: bool = False

    @property
    def rank(self) -> int:
        return max(len(each.down) for each in self.factors.values())


def _aligned(array: Floats) -> Floats:
    room = np.empty(array.size + _CACHE_LINE_FLOATS, np.float32)
    copy = room[-room.ctypes.data // 4 % _CACHE_LINE_FLOATS :][: array.size].reshape(array.shape)
    copy[:] = array
    return copy
