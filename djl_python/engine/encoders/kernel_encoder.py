"""The BERT family on our CPU kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.encoders.head import Dense, Head
from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels import attention, encoder
from djl_python.engine.kernels.host import PANEL
from djl_python.engine.kernels.memory import Floats, allocate, allocate_rows, round_up
from djl_python.engine.kernels.projection import BLOCK_ROWS, Product
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.models.bert import first_position, read_architecture, with_berts_names
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.linear import Linear, Module
from djl_python.engine.weights.packing import Packer
from djl_python.engine.weights.tensors import Tensor
from djl_python.progress import Report
from protocol.wire.encoding import EncoderInput


class KernelEncoder:
    name = "CPU kernels"

    def __init__(self, checkpoint: Checkpoint, threads: int, classifies: bool, report: Report) -> None:
        self._shape = shape = read_architecture(checkpoint.config)
        self._tensors = with_berts_names(checkpoint.tensors)
        packer = Packer(self._tensors, report)
        self._first_position = first_position(checkpoint.config)
        kinds = ["word", "position"] + ["token_type"] * ("embeddings.token_type_embeddings.weight" in self._tensors)
        tables = [self._matrix(packer, f"embeddings.{kind}_embeddings") for kind in kinds]
        self._tables = [(table, np.array(table.stored())) for table in tables]
        dense = shape.classifier.items() if classifies else ()
        self.classifier = Head(layers=[self._dense(packer, name, activation) for name, activation in dense])
        self._model = self._pack(packer)
        self._thread_pool = ThreadPool(threads)
        self._scratch = attention.allocate_scratch(threads, 1, shape.width // shape.heads)
        self._reserve(0, 0)

    def run(self, inputs: list[EncoderInput]) -> list[Floats]:
        """Each input's token states, which the next call overwrites."""
        lengths = np.array([len(each.ids) for each in inputs])
        blocks, ends = -(-lengths // attention.BLOCK_TOKENS), np.cumsum(lengths)
        rows, block_count = int(ends[-1]), int(blocks.sum())
        if rows > len(self._state.hidden) or block_count > len(self._pages.keys):
            self._reserve(max(2 * rows, len(self._state.hidden)), max(2 * block_count, len(self._pages.keys)))
        positions = np.arange(rows) - np.repeat(ends - lengths, lengths)
        batch = encoder.EncoderBatch(
            positions,
            np.repeat(lengths, lengths),
            np.repeat(np.cumsum(blocks) - blocks, lengths),
            np.arange(block_count),
            np.append(np.flatnonzero(positions % attention.SPAN_ROWS == 0), rows),
        )
        ids, type_ids = (np.concatenate([each[column] for each in inputs]) for column in (0, 1))
        hidden = self._state.hidden[:rows, : self._shape.width]
        hidden[:] = 0
        places = self._number(ids, positions)
        for (table, stored), indices in zip(self._tables, (ids, places, type_ids), strict=False):
            hidden += table.widen(stored.take(indices, 0, mode="clip"))  # some models know one token type only
        self._thread_pool.run(encoder.encode, self._model, self._pages, batch, self._state, self._scratch)
        return np.split(hidden, ends[:-1])

    def _number(self, ids: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
        """Rows of the table of positions. RoBERTa skips padding tokens, which a text may spell out."""
        padding = self._first_position - 1
        is_padding = ids == padding
        before = np.cumsum(is_padding) - is_padding
        skipped = before - before[np.arange(len(ids)) - positions]
        return np.where(is_padding, padding, positions + self._first_position - skipped)

    def _reserve(self, rows: int, blocks: int) -> None:
        shape = self._shape
        widths = shape.width, 3 * shape.width, shape.width, shape.inner_width
        hidden, qkv, attended, inner = (allocate_rows(rows, round_up(width, PANEL)) for width in widths)
        spare = allocate(self._thread_pool.size, BLOCK_ROWS, PANEL)
        self._state = encoder.EncoderBuffers(hidden, qkv, attended, inner, spare)
        self._pages = attention.allocate_pages(blocks, 1, shape.heads, shape.width // shape.heads)

    def _pack(self, packer: Packer) -> encoder.EncoderWeights:
        layers, width, inner = self._shape.layers, self._shape.width, self._shape.inner_width

        def norm(module: str) -> Floats:
            return np.stack([packer.tensor(f"{module}.{part}", width).floats() for part in ("weight", "bias")])

        def stack(inputs: int, outputs: int, *names: str) -> Linear:
            modules = tuple(Module(f"encoder.layer.{{}}.{name}", outputs, has_bias=True) for name in names)
            return Linear(modules, inputs, layers)

        linears = (
            stack(width, width, "attention.self.query", "attention.self.key", "attention.self.value"),
            stack(width, width, "attention.output.dense"),
            stack(width, inner, "intermediate.dense"),
            stack(inner, width, "output.dense"),
        )
        qkv, out, up, down = (Product.by(packed) for (packed,) in packer.pack(linears).values())
        attention_norm, mlp_norm = (
            np.stack([norm(f"encoder.layer.{layer}.{module}.LayerNorm") for layer in range(layers)])
            for module in ("attention.output", "output")
        )
        first_norm = norm("embeddings.LayerNorm")
        return encoder.EncoderWeights(self._shape.epsilon, first_norm, qkv, out, attention_norm, up, down, mlp_norm)

    def _matrix(self, packer: Packer, module: str) -> Tensor:
        """One with any number of rows."""
        if not (found := self._tensors.get(f"{module}.weight")):
            raise Unsupported(f"the checkpoint has no {module}.weight")
        packer.tensor(f"{module}.weight", found.shape[0], self._shape.width)
        return found

    def _dense(self, packer: Packer, module: str, activation: str) -> Dense:
        weight = self._matrix(packer, module).floats()
        return Dense(weight, packer.tensor(f"{module}.bias", len(weight)).floats(), activation)
