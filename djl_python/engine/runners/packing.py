"""Lay a checkpoint's tensors out as the kernels read them. Weights keep the precision they were saved in."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from djl_python.engine.checkpoint import STORAGE_TYPES, Tensor
from djl_python.engine.kernels.decoder import Model
from djl_python.engine.kernels.host import LANES, PANEL
from djl_python.engine.kernels.memory import Floats, Integers, allocate, round_up
from djl_python.engine.kernels.panels import STRANDS
from djl_python.engine.kernels.projection import Packed, pack
from djl_python.engine.runners.llama_family import Architecture, Unsupported

# For each module that a packed matrix joins, the columns that its outputs go to.
Layout = dict[str, Integers]


def pack_model(tensors: dict[str, Tensor], shape: Architecture, report: Callable[[str], None]) -> Model:
    packer = Packer(tensors, [f"model.layers.{layer}." for layer in range(shape.layers)], report)
    hidden, queries, keys = shape.hidden_size, shape.query_heads * shape.head_size, shape.kv_heads * shape.head_size
    gates = np.arange(shape.mlp_size) // LANES * PANEL + np.arange(shape.mlp_size) % LANES

    qkv = {
        "self_attn.q_proj": np.arange(queries),
        "self_attn.k_proj": np.arange(keys) + queries,
        "self_attn.v_proj": np.arange(keys) + queries + keys,
    }
    attention_out = {"self_attn.o_proj": np.arange(hidden)}
    gate_up = {"mlp.gate_proj": gates, "mlp.up_proj": gates + LANES}
    down = {"mlp.down_proj": np.arange(hidden)}

    embedding = packer.matrices([""], {"model.embed_tokens": np.arange(shape.vocab_size)}, hidden)[0]
    if shape.ties_embeddings:
        unembedding = embedding
    else:
        unembedding = packer.matrices([""], {"lm_head": np.arange(shape.vocab_size)}, hidden)[0]
    return Model(
        query_heads=shape.query_heads,
        epsilon=shape.epsilon,
        rotary_frequencies=shape.rotary_frequencies,
        rotary_scale=shape.rotary_scale,
        embedding=embedding,
        final_norm=packer.tensor("model.norm.weight", hidden).floats(),
        unembedding=unembedding,
        windows=np.array(shape.windows, np.int64),
        attention_norm=packer.norms("input_layernorm", hidden),
        qkv=packer.matrices(packer.layers, qkv, hidden),
        qkv_bias=packer.biases(qkv),
        query_norm=packer.norms("self_attn.q_norm", shape.head_size, optional=True),
        key_norm=packer.norms("self_attn.k_norm", shape.head_size, optional=True),
        attention_out=packer.matrices(packer.layers, attention_out, queries),
        attention_out_bias=packer.biases(attention_out),
        mlp_norm=packer.norms("post_attention_layernorm", hidden),
        gate_up=packer.matrices(packer.layers, gate_up, hidden),
        gate_up_bias=packer.biases(gate_up),
        down=packer.matrices(packer.layers, down, shape.mlp_size),
        down_bias=packer.biases(down),
    )


def _width(layout: Layout) -> int:
    return round_up(max(int(columns[-1]) for columns in layout.values()) + 1, PANEL)


class Packer:
    def __init__(self, tensors: dict[str, Tensor], layers: list[str], report: Callable[[str], None]) -> None:
        """`layers` are the prefixes of their tensors' names."""
        if not tensors:
            raise Unsupported("the weights are not in safetensors files")
        self.layers = layers
        self._tensors = tensors
        self._report = report
        self._packed = 0
        matrices = [tensor for tensor in tensors.values() if len(tensor.shape) == 2]
        self._total = sum(tensor.shape[0] * tensor.shape[1] for tensor in matrices)
        # One format serves the whole model, and float32 holds any mixture exactly.
        dtypes = {tensor.dtype for tensor in matrices}
        self._dtype = dtypes.pop() if len(dtypes) == 1 and dtypes <= STORAGE_TYPES.keys() else "F32"

    def tensor(self, name: str, *shape: int) -> Tensor:
        # Kernels check no bounds, so nothing of the wrong shape may reach them.
        tensor = self._tensors.get(name)
        if tensor is None or tensor.shape != shape or tensor.dtype not in STORAGE_TYPES:
            raise Unsupported(f"the checkpoint has no floating-point {name} of shape {list(shape)}")
        return tensor

    def matrices(self, prefixes: list[str], layout: Layout, depth: int) -> Packed:
        # The depth is padded with zero weights. In memory, strands come before panels.
        shape = len(prefixes), STRANDS, _width(layout) // PANEL, round_up(depth, STRANDS) // STRANDS, PANEL
        packed = allocate(*shape, dtype=STORAGE_TYPES[self._dtype]).transpose(0, 2, 3, 1, 4)
        for panels, prefix in zip(packed, prefixes, strict=True):
            for module, columns in layout.items():
                tensor = self.tensor(f"{prefix}{module}.weight", len(columns), depth)
                pack(self._read(tensor), _pair_up(columns) if self._dtype == "BF16" else columns, panels)
                self._packed += len(columns) * depth
            self._report(f"Loading weights: {100 * self._packed // self._total}%")
        return packed.view(np.uint32) if self._dtype == "BF16" else packed

    def biases(self, layout: Layout) -> Floats:
        biased = [module for module in layout if f"{self.layers[0]}{module}.bias" in self._tensors]
        packed = allocate(len(self.layers), _width(layout) if biased else 0)
        for row, prefix in zip(packed, self.layers, strict=True):
            for module in biased:
                row[layout[module]] = self.tensor(f"{prefix}{module}.bias", len(layout[module])).floats()
        return packed

    def norms(self, module: str, size: int, optional: bool = False) -> Floats:
        if optional and f"{self.layers[0]}{module}.weight" not in self._tensors:
            return allocate(len(self.layers), 0)
        return np.stack([self.tensor(f"{prefix}{module}.weight", size).floats() for prefix in self.layers])

    def _read(self, tensor: Tensor) -> NDArray[Any]:
        return tensor.stored() if tensor.dtype == self._dtype else tensor.floats()


def _pair_up(columns: Integers) -> Integers:
    """Put columns j and j + LANES of a panel side by side, where they make one 32-bit lane."""
    return columns // PANEL * PANEL + columns % LANES * 2 + columns % PANEL // LANES
