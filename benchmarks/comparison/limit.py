"""The rate that this machine's arithmetic and memory would allow, if nothing else took any time."""

import time
from typing import NamedTuple

import numba
import numpy as np

from djl_python.engine.kernels.host import LANES, UNIT
from djl_python.engine.kernels.memory import allocate
from djl_python.engine.kernels.thread_pool import ThreadPool, join, phase
from djl_python.engine.kernels.vectors import broadcast, fma, lane_sum, load
from djl_python.engine.models.description import Attention, Experts, Recurrence, find_all
from djl_python.engine.models.families import describe
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.linear import Linear
from protocol.config.settings import Options
from protocol.system.resources import cpu_budget
from tests.support import model_folder

_TASKS, _TURNS = 256, 2**18
# Without VNNI, 64 products take three instructions. AVX2 cores add on a port of its own, and AVX-512 cores have none.
_BYTE_PRODUCTS_PER_FLOAT_PRODUCT = {"pairs": 2 if LANES == 8 else 4 / 3, "vnni": 4, "sdot": 4, "i8mm": 8, "portable": 1}


@numba.njit(nogil=True, _nrt=False)
def _multiply_in_registers(member, results):
    for task in phase(member, _TASKS):
        x = broadcast(results[task])
        a, b, c, d, e, f, g, h, i, j = x + 0, x + 1, x + 2, x + 3, x + 4, x + 5, x + 6, x + 7, x + 8, x + 9
        for _ in range(_TURNS):
            a, b, c, d, e = fma(x, x, a), fma(x, x, b), fma(x, x, c), fma(x, x, d), fma(x, x, e)
            f, g, h, i, j = fma(x, x, f), fma(x, x, g), fma(x, x, h), fma(x, x, i), fma(x, x, j)
        results[task] = 0 * lane_sum(a + b + c + d + e + f + g + h + i + j)
    join(member)


@numba.njit(nogil=True, _nrt=False)
def read_four_streams(member, data, results):
    for task in phase(member, _TASKS):
        a = b = c = d = broadcast(0.0)
        for at in range(0, data.shape[2], LANES):
            a, b = a + load(data[0, task], at), b + load(data[1, task], at)
            c, d = c + load(data[2, task], at), d + load(data[3, task], at)
        results[task] = 0 * lane_sum(a + b + c + d)
    join(member)


class Machine(NamedTuple):
    products: float  # float32 multiply-adds in a second
    bytes: float  # read from memory in a second

    @classmethod
    def measure(cls):
        """The best of several tries."""
        thread_pool, results = ThreadPool(cpu_budget()), np.zeros(_TASKS, np.float32)
        (data := allocate(4, _TASKS, 2**17))[:] = 1

        def seconds(*call):
            start = time.perf_counter()
            thread_pool.run(*call)
            return time.perf_counter() - start

        computing = min(seconds(_multiply_in_registers, results) for _ in range(6))
        reading = min(seconds(read_four_streams, data, results) for _ in range(12))
        thread_pool.close()
        return cls(_TASKS * _TURNS * 10 * LANES / computing, data.nbytes / reading)

    def rate(self, checkpoint, bits, workload):
        """Prompts are bound by arithmetic. Each later step is bound by that or by memory, whichever is slower."""
        model = describe(Checkpoint(model_folder(str(checkpoint))).config, Options()).decoder
        kv_bytes = 4 if bits == 16 else 2
        if checkpoint.is_file():
            tables = 1 if model.ties_embeddings else 2
            bits = 8 * checkpoint.stat().st_size / (_weights(model.layers) + tables * _weights(model.head))
        mixers, experts = list(find_all(Attention, model.layers)), list(find_all(Experts, model.layers))
        queries, keys = (
            sum(each.head_size * getattr(each, heads) for each in mixers) for heads in ("heads", "kv_heads")
        )
        state = sum(each.value_heads * each.value_size * each.key_size for each in find_all(Recurrence, model.layers))

        def touched(rows):
            """The layers' weights that so many rows need, if each picks its experts at random."""
            idle = sum(_weights(each.mlp) * (1 - each.router.choices / each.mlp.up.count) ** rows for each in experts)
            return _weights(model.layers) - idle

        layers, head = touched(1), _weights(model.head)
        speedup = _BYTE_PRODUCTS_PER_FLOAT_PRODUCT[UNIT.byte_dot] if bits < 16 else 1

        def computing(positions, products):
            attention = 2 * queries * sum(positions) + 4 * state * len(positions)
            return (len(positions) * products / speedup + attention) / self.products

        shared, length = workload.shared_words, workload.shared_words + workload.own_words
        seconds = computing(range(shared), layers) + workload.requests * computing(range(shared, length), layers)
        for position in range(length, length + workload.new_tokens - 1):
            cached = 2 * keys * (shared + workload.clients * (position - shared))
            weights = (touched(workload.clients) + head) * bits / 8
            reading = (
                weights + kv_bytes * cached + 2 * 4 * state * workload.clients
            ) / self.bytes  # states are written
            step = max(reading, computing([position] * workload.clients, layers + head))
            seconds += step * workload.requests / workload.clients
        return workload.tokens / seconds


def _weights(part):
    return sum(each.count * each.inputs * each.outputs for each in find_all(Linear, part))
