"""How one stream's decode step scales with cores: measured on those that this machine has, and predicted for more.

    .venv/bin/python -m benchmarks.cores MODEL [OPTION=VALUE ...] [--depth TOKENS] [--bandwidth GB_PER_SECOND]

For the prediction, one thread does a step as a pool of that size would divide it, and notes each phase's tasks and
time. A phase then takes as many rounds as its tasks need. To that come the time outside the kernels, and what waking
the helpers and handing out tasks cost here. Each core is taken to read memory as fast as one does here, up to the
`--bandwidth` of all. A larger CPU's cores lie further apart, so the prediction is a best case.

Two columns are shares of one core's time: what one thread does alone, and the phases with fewer tasks than cores.
"""

import contextlib
import math
import statistics
import time

import numba
import numpy as np

from benchmarks.bandwidth import seconds
from benchmarks.settings import for_engine, model_parser
from djl_python.engine.kernels.thread_pool import ThreadPool, join, phase, trace
from djl_python.engine.loading import load_engine
from djl_python.engine.program.builder import Program
from djl_python.engine.program.linking import NO_STEP, LinkedProgram
from protocol.config.settings import DeviceOptions
from protocol.system.resources import core_budget
from protocol.wire.generation import GenerationRequest, Sampling

COUNTS, STEPS = (1, 2, 4, 8, 16, 32, 64, 128), 9
_PHASES, _HELPERS = 20_000, 8


@numba.njit(nogil=True, _nrt=False)
def _idle_phases(thread, counts):
    for _ in range(_PHASES):
        for _ in phase(thread, thread.pool_size):
            for _ in range(100):  # long enough for each thread to get its own
                counts[thread.rank, 0] = math.sqrt(counts[thread.rank, 0] + 1)
    join(thread)


def measure_overheads():
    """In seconds: handing out one run of tasks, and waking one helper."""
    counts, alone, pair, many = np.zeros((2, 64)), ThreadPool(1), ThreadPool(2), ThreadPool(_HELPERS + 1)
    apart, together = (min(seconds(pool.run, _idle_phases, counts) for _ in range(9)) for pool in (alone, pair))
    nothing, start = LinkedProgram(Program([], []), many), time.process_time()
    for _ in range(200):
        nothing.run(NO_STEP)
        time.sleep(0.001)
    return max(0, together - apart) / _PHASES / 2, (time.process_time() - start) / 200 / _HELPERS


def trace_steps(engine, threads):
    """Each phase's tasks and seconds, and the seconds outside the kernels."""
    steps, outside = [], []

    def run(function, *arguments, **_):
        outside[-1] -= seconds(lambda: steps[-1].extend(trace(threads, function, *arguments)))

    engine.thread_pool.run = run
    for _ in range(STEPS):
        steps.append([])
        outside.append(0)
        whole = seconds(engine.step)
        outside[-1] += whole
    del engine.thread_pool.run
    return np.median([step for step in steps if len(step) == len(steps[-1])], 0).T, statistics.median(outside)


def count_claims(tasks, threads):
    """As `thread_pool` hands them out."""
    claims = 0
    while tasks > 0:
        tasks, claims = tasks - max(1, tasks // (2 * threads)), claims + 1
    return claims


def main():
    parser = model_parser("benchmarks.cores", __doc__)
    parser.add_argument("--depth", type=int, default=1024)
    parser.add_argument("--bandwidth", type=float, default=math.inf, help="of the machine that is predicted, in GB/s")
    arguments = parser.parse_args()
    with contextlib.closing(load_engine(*for_engine(arguments, max_speculative_tokens=0), DeviceOptions())) as engine:
        prompt, sampling = [100 + at % 200 for at in range(arguments.depth)], Sampling(temperature=0.7, top_p=0.95)
        engine.add(GenerationRequest(prompt_ids=prompt, max_new_tokens=256, ignore_eos=True, sampling=sampling))
        while not engine.step():
            pass
        (claim, waking), runner = measure_overheads(), engine.runner
        size = runner.packed_bytes + arguments.depth * runner.kv_bytes_per_token
        print(f"A claim of tasks takes {1e9 * claim:.0f} ns, and waking a helper {1e6 * waking:.0f} µs.")
        print("| Cores | Barriers | Serial | Short of tasks | Predicted, ms | Speed-up | GB/s | Measured, ms |")
        for count in COUNTS:
            (tasks, times), outside = trace_steps(engine, count)
            whole, serial = outside + times.sum(), outside + times[tasks <= 1].sum()
            shared = max(
                (times * np.ceil(tasks / count) / tasks.clip(1))[tasks > 1].sum(), size / 1e9 / arguments.bandwidth
            )
            claims = sum(count_claims(each, count) for each in tasks[tasks > 1]) * (count > 1)
            predicted, measured = serial + shared + claims * claim + (count - 1) * waking / 2, ""
            if count <= core_budget():
                engine.thread_pool.active = count
                measured = f"{1e3 * statistics.median(seconds(engine.step) for _ in range(STEPS)):.1f}"
            shares = (f"{part / whole:.1%}" for part in (serial, times[(tasks > 1) & (tasks < count)].sum()))
            rates = f"{1e3 * predicted:.1f}", f"{whole / predicted:.1f}", round(size / predicted / 1e9)
            print("|", *(f"{each} |" for each in (count, np.count_nonzero(tasks), *shares, *rates, measured)))


if __name__ == "__main__":
    main()
