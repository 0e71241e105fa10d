"""Where a model computes, in which precision, and how much of that device's memory is left for its KV pool."""

import functools
from typing import Any

import torch

from djl_python.engine.runners.device.linears import DeviceLinears
from djl_python.engine.runners.device.sharding import Cut, is_experts, shard
from djl_python.engine.runners.device.stages import Grid, keep_stage
from djl_python.engine.runners.transformers.checkpoint import load_module
from djl_python.engine.runners.transformers.model import TorchModel
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import Report
from protocol.config.settings import DeviceOptions, Options
from protocol.errors import LoadError

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
}
_OVERFLOW_IN_FLOAT16 = "gemma2", "gemma3", "gemma4"
_SPARE_BYTES = 2**30  # for graphs, and for what libraries allocate behind torch's back


def choose_dtype(config: dict[str, Any], stored: torch.dtype | None, capability: tuple[int, int]) -> torch.dtype:
    has_bf16 = capability >= (8, 0)
    if str(config.get("model_type")).startswith(_OVERFLOW_IN_FLOAT16):
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.bfloat16 if has_bf16 and stored != torch.float16 else torch.float16


class Placement:
    def __init__(
        self, checkpoint: Checkpoint, options: Options, own: DeviceOptions, on_gpu: bool, rank: int = 0
    ) -> None:
        self.checkpoint, self.options, self.own, self.rank = checkpoint, options, own, rank
        self.device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
        self._stored = _DTYPES.get(checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype") or "")
        self.dtype = torch.float32
        if on_gpu:
            torch.cuda.set_device(self.device)
            torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length of a native cache
            self.dtype = choose_dtype(checkpoint.config, self._stored, torch.cuda.get_device_capability())
        # A file that names a precision means it for a GPU.
        if on_gpu or options.runner == "device":
            self.dtype = _DTYPES.get(own.dtype, self.dtype)

    def __str__(self) -> str:
        place = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "the CPU"
        return f"{place} in {str(self.dtype).removeprefix('torch.')}"

    def read(self) -> Any:
        """The whole model, on the host. As far as its precision allows, the weights are only mapped."""
        is_as_wide = self._stored and self._stored.itemsize == self.dtype.itemsize
        return load_module(self.checkpoint, self.options, self._stored if self._stored and is_as_wide else self.dtype)

    def settle(self, module: Any, ranks: int = 1, report: Report = lambda text: None) -> TorchModel:
        """Move this rank's part of what `read` gave to the device."""
        read_as, cuts = module.dtype, self._split(module) if ranks > 1 else {}
        try:
            for count, tensor in enumerate(tensors := [*module.parameters(), *module.buffers()]):
                report(f"Placing weights: {100 * count // len(tensors)}%")
                tensor.data = tensor.data.to(self.device, self.dtype if tensor.dtype == read_as else tensor.dtype)
        except torch.OutOfMemoryError:
            raise LoadError("The weights do not fit the GPU; raise option.tensor_parallel_degree", 507) from None
        # transformers chooses as if launches were dear, and would have a graph copy an expert for each token.
        has_grouped_products = self.device.type == "cuda" and torch.cuda.get_device_capability()[0] in (9, 10)
        if has_grouped_products and self.dtype == torch.bfloat16 and any(map(is_experts, module.modules())):
            module.set_experts_implementation("grouped_mm")
        return TorchModel(module, self.options, functools.partial(DeviceLinears, cuts))

    def _split(self, module: Any) -> dict[str, Cut]:
        grid = Grid(self.rank, self.own.parts, self.own.pipeline_parallel_degree)
        within, across = grid.make_groups()
        if grid.stages > 1:
            keep_stage(module, grid, across)
        return shard(module, grid.part, grid.parts, within) if grid.parts > 1 else {}

    def room(self) -> int | None:
        """Bytes for the KV pool, or None on the CPU. What torch has cached is taken, since steps need it."""
        if self.device.type != "cuda":
            return None
        free, total = torch.cuda.mem_get_info()
        allowed = int(total * self.own.gpu_memory_utilization) - torch.cuda.memory_reserved()
        return max(0, min(allowed, free - _SPARE_BYTES))
