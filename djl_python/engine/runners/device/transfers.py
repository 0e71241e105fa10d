"""Copies between the host and a device that do not make the host wait for the device's queue."""

import itertools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from djl_python.engine.kernels.memory import Integers, round_up
from djl_python.engine.runners.device.plan import Layout


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def upload_layout(layout: Layout[Integers], device: torch.device) -> Layout[torch.Tensor]:
    return split_columns(upload(join_columns(layout), device), layout)


def join_columns(layout: Layout[Integers]) -> Integers:
    """One array, for one copy."""
    starts = _starts(layout)
    joined = np.zeros(starts[-1], np.int64)
    for start, column in zip(starts, layout, strict=False):
        joined[start : start + len(column)] = column
    return joined


def split_columns(joined: torch.Tensor, like: Layout[Integers]) -> Layout[torch.Tensor]:
    """Views. `tables` comes last and takes all the rest, so a graph's columns stay where they are as it grows."""
    starts = _starts(like)
    fixed = (joined[start : start + len(column)] for start, column in zip(starts, like[:-1], strict=False))
    return Layout._make([*fixed, joined[starts[-2] :]])


def _starts(layout: Layout[Integers]) -> list[int]:
    """At multiples of 16 bytes, or Triton would compile a kernel for each way in which its pointers are aligned."""
    return [0, *itertools.accumulate(round_up(len(column), 2) for column in layout)]


class Download:
    """Tensors on their way to the host."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrival = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[NDArray[Any]]:
        if self._arrival:
            self._arrival.synchronize()
        return [copy.numpy() for copy in self._copies]
