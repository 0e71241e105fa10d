"""Build an engine for a model folder: choose the runner, size the KV pool and warm everything up."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from djl_python.engine.caches.block_files import BlockFiles
from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.caches.disk import DiskCache
from djl_python.engine.caches.layer_cache import LayerCache
from djl_python.engine.caches.partial_blocks import PartialBlocks
from djl_python.engine.caches.sizing import BlockBytes, PoolSizes, size_pools
from djl_python.engine.caches.states import StateCache
from djl_python.engine.caches.windows import WindowCache
from djl_python.engine.drafting.loading import load_drafting
from djl_python.engine.engine import Engine
from djl_python.engine.kernels.host import HAS_BFLOAT16_DOT, UNIT
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.runner import Runner
from djl_python.engine.runners.choice import count_gpus, fit_to_checkpoint, load_runner
from djl_python.engine.runners.identity import identify
from djl_python.engine.runners.kernel_runner import KernelRunner
from djl_python.engine.scheduler import Scheduler
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.progress import Report
from protocol.config.settings import DeviceOptions, Options
from protocol.errors import LoadError
from protocol.system.resources import core_budget, cpu_share, memory_budget
from protocol.system.topology import numa_nodes
from protocol.wire.generation import GenerationRequest, ModelLimits

logger = logging.getLogger(__name__)

_KV_SHARE_OF_MEMORY = 0.25
# A GPU computes a long step in little time, and its pool costs the same memory full or empty.
_GPU_DEFAULTS = {"max_rolling_batch_prefill_tokens": 4096, "prefix_cache_tokens": sys.maxsize}


def load_engine(
    checkpoint: Checkpoint,
    options: Options,
    for_device: DeviceOptions,
    report: Report = logger.debug,
    draft: Checkpoint | None = None,
) -> Engine:
    """`report` hears of each stage of the load. `draft` is a small model with the same tokens."""
    options = fit_to_checkpoint(options, checkpoint.config)
    thread_pool = ThreadPool(options.threads or core_budget(), options.threads or cpu_share())
    gpus = count_gpus(options)
    if gpus:
        options = options.model_copy(
            update=_GPU_DEFAULTS | options.model_dump(include=options.model_fields_set & _GPU_DEFAULTS.keys())
        )
    runner = load_runner(checkpoint, options, for_device, gpus, thread_pool, report)

    context = options.max_model_len or runner.context_length
    if context > runner.context_length:
        raise LoadError(f"option.max_model_len is {context}, but the model's context is {runner.context_length} tokens")
    sizes = _size_pools(runner, options, needed := context + runner.source_tokens)
    blocks = sizes.pages
    if runner.source_tokens and needed > blocks * BLOCK_TOKENS:
        raise LoadError(f"The KV cache must hold {needed} tokens, for a source and its answer (option.kv_cache_tokens)")
    if context > blocks * BLOCK_TOKENS:
        context = blocks * BLOCK_TOKENS
        logger.warning(
            "The context is lowered to the %d tokens that the KV cache holds (option.kv_cache_tokens)", context
        )
    step_tokens = options.max_rolling_batch_prefill_tokens
    layer_caches = tuple(_reserve_layer_caches(runner, sizes, step_tokens + runner.whole_image_tokens))
    runner.reserve(blocks)

    # An agent's history that did not fit the cache would be computed again in every turn.
    keeps_longest = "prefix_cache_tokens" not in options.model_fields_set
    pool = BlockPool(blocks, BLOCK_TOKENS, sizes.cached_blocks if runner.shares_blocks else 0, keeps_longest)
    scheduler = Scheduler(pool, step_tokens, options.max_rolling_batch_size, runner.splits_prompts, layer_caches)
    if pool.cache_blocks and isinstance(runner, KernelRunner):
        scheduler.partial_blocks = None if layer_caches else PartialBlocks(pool, runner.pages.copy)
        if options.prefix_cache_dir:
            folder, most_bytes = Path(options.prefix_cache_dir).expanduser(), int(options.prefix_cache_dir_gb * 1e9)
            files = BlockFiles(folder, most_bytes, identify(checkpoint, runner, options, report))
            scheduler.disk = DiskCache(files, pool, runner.pages, layer_caches)
    limits = ModelLimits(max_model_len=context, vocab_size=runner.vocab_size)
    drafting = load_drafting(runner, draft, options, thread_pool, report)
    eos_ids = frozenset(checkpoint.eos_ids(runner.vocab_size))
    engine = Engine(runner, scheduler, thread_pool, limits, eos_ids, options, drafting)

    report("Warming up (the first start compiles kernels)")
    try:
        _warm_up(engine)
    except BaseException:
        engine.close()
        raise
    threads, tokens = "" if gpus else f"; {thread_pool.active} threads with {UNIT.name}", blocks * BLOCK_TOKENS
    memory = tokens * runner.kv_bytes_per_token + sum(
        each.pool.capacity * each.memory.block_bytes for each in layer_caches
    )
    cache = f"KV cache of {tokens} tokens (up to {memory >> 20} MiB)"
    logger.info("Runner: %s%s; context of %d tokens; %s", runner.name, threads, context, cache)
    _log_advice(options, engine, is_on_gpu=bool(gpus))
    return engine


def _log_advice(options: Options, engine: Engine, is_on_gpu: bool) -> None:
    if not is_on_gpu and (nodes := len(numa_nodes())) > 1:
        logger.info("This worker spans %d NUMA nodes. With minWorkers=%d, each node gets its own", nodes, nodes)
    if options.bfloat16_products and not (HAS_BFLOAT16_DOT and isinstance(engine.runner, KernelRunner)):
        logger.warning("option.bfloat16_products has no effect: it needs the CPU kernels, and a CPU with AVX-512 BF16")
    if options.prefix_cache_dir and not engine.scheduler.disk:
        logger.warning("option.prefix_cache_dir has no effect: it needs the CPU kernels, and the prefix cache")


def _warm_up(engine: Engine) -> None:
    """The runner has checked its weights, but finite ones can still overflow."""
    token = engine.limits.vocab_size // 2  # the first is often padding, whose embedding of zeros would hide that
    engine.add(GenerationRequest(prompt_ids=[token], max_new_tokens=1), source=engine.runner.encode_example())
    while not (results := engine.step()):  # a source may take several
        pass
    if results[0].sampled is None:
        raise LoadError(
            "The model cannot produce a token: its logits are NaN or infinite. Check its weights and config.json, "
            "and on a GPU option.dtype"
        )


def _size_pools(runner: Runner, options: Options, context: int) -> PoolSizes:
    others = (memory.block_bytes if memory else 0 for memory in (runner.window_memory, runner.state_memory))
    cost = BlockBytes(runner.kv_bytes_per_token * BLOCK_TOKENS, *others)
    window = runner.window + runner.whole_image_tokens
    sizes = size_pools(cost, window, int(memory_budget() * _KV_SHARE_OF_MEMORY), context, options)
    if options.kv_cache_tokens or (room := runner.gpu_room(options.max_rolling_batch_prefill_tokens)) is None:
        return sizes
    if room < cost.pages:
        raise LoadError("The model leaves the GPU no room for a KV cache within option.gpu_memory_utilization", 507)
    return sizes._replace(pages=room // cost.pages)


def _reserve_layer_caches(runner: Runner, sizes: PoolSizes, step_tokens: int) -> Iterator[LayerCache]:
    if memory := runner.window_memory:
        memory.reserve(sizes.windows)
        yield WindowCache(
            BlockPool(sizes.windows, BLOCK_TOKENS, sizes.cached_blocks), memory, runner.window, step_tokens
        )
    if memory := runner.state_memory:
        memory.reserve(sizes.states)
        yield StateCache(BlockPool(sizes.states, BLOCK_TOKENS, sizes.cached_states), memory, sizes.snapshot_interval)
