"""Steps of decodes as CUDA graphs: one launch, where the model's Python would make hundreds."""

import bisect
from collections.abc import Callable

import numpy as np
import torch

from djl_python.engine.kernels.memory import Integers
from djl_python.engine.runners.device.plan import Layout, pad
from djl_python.engine.runners.device.transfers import join_columns, split_columns, upload

Work = Callable[[], object]
Forward = Callable[[Layout[torch.Tensor]], torch.Tensor]

_SIZES = 1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 64)
_NOTHING: Layout[Integers] = Layout._make(np.zeros(0, np.int64) for _ in Layout._fields)


def cuda_recorder() -> Callable[[Work], Work]:
    """What it records shares one pool of memory, so no result may be left there."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(work: Work) -> Work:
        work()  # libraries set themselves up in a first run
        torch.cuda.synchronize()
        # A wait for the device raises here, where it does no harm. Inside a capture it can spoil the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        way_back = torch.cuda.stream(torch.cuda.current_stream())  # a failed capture stays on its own stream
        with way_back, torch.cuda.graph(graph, pool, stream, "thread_local"):
            work()
        return graph.replay

    return record


class Graphs:
    """A graph reads and writes fixed addresses, so all inputs are copied to one buffer, and all logits to another."""

    def __init__(self, most_rows: int, most_blocks: int, like_logits: torch.Tensor) -> None:
        """`most_blocks` is of one sequence."""
        self.sizes = _SIZES[: bisect.bisect_left(_SIZES, most_rows) + 1]
        length = len(join_columns(pad(_NOTHING, self.sizes[-1]))) + self.sizes[-1] * most_blocks
        self._inputs = torch.zeros(length, dtype=torch.int64, device=like_logits.device)
        self._logits = like_logits.new_empty(self.sizes[-1], like_logits.shape[1])
        self._replays: dict[int, Work] = {}

    def capture(self, size: int, forward: Forward, record: Callable[[Work], Work]) -> None:
        """The largest first, so that the others fit in its memory."""
        layout = self._fill(pad(_NOTHING, size))
        self._replays[size] = record(lambda: self._logits[:size].copy_(forward(layout)))

    def takes(self, layout: Layout[Integers]) -> bool:
        return not len(layout.prefills) and len(layout.logit_rows) == len(layout.tokens) <= self.sizes[-1]

    def replay(self, on_host: Layout[Integers], tokens: torch.Tensor | None) -> torch.Tensor:
        """`tokens`, if given, take the place of the layout's. The logits last until the next replay."""
        rows = len(on_host.tokens)
        size = self.sizes[bisect.bisect_left(self.sizes, rows)]
        layout = self._fill(pad(on_host, size))
        if tokens is not None:
            layout.tokens[:rows] = tokens
        self._replays[size]()
        return self._logits[:rows]

    def _fill(self, on_host: Layout[Integers]) -> Layout[torch.Tensor]:
        joined = join_columns(on_host)
        self._inputs[: len(joined)] = upload(joined, self._inputs.device)
        return split_columns(self._inputs, on_host)
