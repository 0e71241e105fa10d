"""How many blocks each pool gets of the memory for caches."""

from typing import NamedTuple

from djl_python.engine.caches.windows import most_blocks_held
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from protocol.config.settings import Options

_FEWEST_SLOTS = 2  # a snapshot, and the state that grows from it
_FEWEST_SNAPSHOTS = 8
_SNAPSHOT_INTERVAL = 2048


class BlockBytes(NamedTuple):
    """Of one block in each pool, or 0 if no layer uses it."""

    pages: int
    windows: int = 0
    states: int = 0


class PoolSizes(NamedTuple):
    pages: int
    windows: int
    states: int
    cached_blocks: int  # of keys and values, that stay once no sequence uses them
    cached_states: int
    snapshot_interval: int


def size_pools(cost: BlockBytes, window: int, budget: int, context: int, options: Options) -> PoolSizes:
    """One sequence of `pages` blocks always fits all three."""
    sequences, all_layers = options.max_rolling_batch_size, max(1, cost.pages + cost.windows)
    cached_blocks = _blocks(options.prefix_cache_tokens) if options.enable_prefix_caching else 0
    slots = snapshots = 0
    if cost.states:  # snapshots may take as much memory as the cached keys and values
        snapshots = min(cached_blocks, max(_FEWEST_SNAPSHOTS, cached_blocks * all_layers // cost.states))
        wanted = sequences + snapshots + options.max_speculative_tokens + _FEWEST_SLOTS
        slots = max(_FEWEST_SLOTS, min(wanted, budget // 2 // cost.states))
        budget = max(budget // 2, budget - slots * cost.states)

    wanted = _blocks(context * sequences)
    pages = windows = _blocks(options.kv_cache_tokens or 0) or min(wanted, _blocks(budget * BLOCK_TOKENS // all_layers))
    held = most_blocks_held(window, options.max_rolling_batch_prefill_tokens)
    if cost.windows and held < pages < wanted and not options.kv_cache_tokens:
        # Memory is short. The full layers come first, for one whole context, and get what the windows do not need.
        windows = min(pages, sequences * held, max(held, (budget - _blocks(context) * cost.pages) // cost.windows))
        pages = min(wanted, (budget - windows * cost.windows) // cost.pages) if cost.pages else wanted
    interval = BLOCK_TOKENS if cost.states <= all_layers else _SNAPSHOT_INTERVAL
    return PoolSizes(pages, windows, slots, cached_blocks, snapshots, interval)


def _blocks(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
