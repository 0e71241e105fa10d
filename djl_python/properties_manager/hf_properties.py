"""The properties with which a handler loads a model through transformers itself."""

from typing import Any

from djl_python.properties_manager.properties import Properties

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class HuggingFaceProperties(Properties):
    device_id: int = -1
    device_map: str | None = None
    low_cpu_mem_usage: bool = False

    @property
    def device(self) -> str | None:
        return f"cuda:{self.device_id}" if self.device_id >= 0 and not self.device_map else None

    @property
    def kwargs(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        dtype = _DTYPES.get(self.dtype or "", self.dtype)
        chosen = {"revision": self.revision, "device_map": self.device_map, "torch_dtype": dtype}
        return {"trust_remote_code": self.trust_remote_code} | {name: value for name, value in chosen.items() if value}
