"""The gauges by which Kubernetes gateways choose a server, under vLLM's names."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client import Metric

_BLOCK_TOKENS = 32


class GatewayLoad(NamedTuple):
    waiting: int
    running: int
    kv_usage: float
    kv_tokens: int
    max_loras: int
    running_adapters: set[str]
    waiting_adapters: set[str]


class GatewayMetrics:
    def __init__(self) -> None:
        self.models: dict[object, tuple[str, Callable[[], GatewayLoad]]] = {}
        self._adapters: dict[str, tuple[dict[str, str], float]] = {}  # by model: the labels, and when they changed

    def collect(self) -> Iterator[Metric]:
        """A model's versions, and its two loads during a reload, are one series."""
        by_name: defaultdict[str, list[GatewayLoad]] = defaultdict(list)
        for name, read in self.models.values():
            by_name[name].append(read())
        self._adapters = {name: self._date(name, _list_adapters(loads)) for name, loads in by_name.items()}
        readers: dict[tuple[str, str], Callable[[str, list[GatewayLoad]], tuple[dict[str, str], float]]] = {
            ("num_requests_waiting", "Requests that wait"): lambda _, loads: ({}, sum(each.waiting for each in loads)),
            ("num_requests_running", "Requests that run"): lambda _, loads: ({}, sum(each.running for each in loads)),
            ("kv_cache_usage_perc", "From 0 to 1"): lambda _, loads: ({}, max(each.kv_usage for each in loads)),
            ("cache_config_info", "The KV cache's size"): lambda _, loads: (_describe_cache(loads), 1),
            ("lora_requests_info", "Adapters in use, and since when"): lambda name, _: self._adapters[name],
        }
        for (suffix, text), read_gauge in readers.items():
            metric = Metric(f"vllm:{suffix}", text, "gauge")
            for name, loads in by_name.items():
                labels, value = read_gauge(name, loads)
                metric.add_sample(metric.name, {"model_name": name} | labels, value)
            yield metric

    describe = collect

    def _date(self, name: str, labels: dict[str, str]) -> tuple[dict[str, str], float]:
        old = self._adapters.get(name)
        return old if old and old[0] == labels else (labels, time.time())


def _describe_cache(loads: list[GatewayLoad]) -> dict[str, str]:
    blocks = sum(each.kv_tokens for each in loads) // _BLOCK_TOKENS
    return {"block_size": str(_BLOCK_TOKENS), "num_gpu_blocks": str(blocks)}


def _list_adapters(loads: list[GatewayLoad]) -> dict[str, str]:
    return {
        "max_lora": str(max(each.max_loras for each in loads)),
        "running_lora_adapters": ",".join(sorted({name for each in loads for name in each.running_adapters})),
        "waiting_lora_adapters": ",".join(sorted({name for each in loads for name in each.waiting_adapters})),
    }
