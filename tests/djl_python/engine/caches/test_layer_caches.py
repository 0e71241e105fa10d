"""Windows and recurrent state under the scheduler, with a model that only records what each block holds."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.caches.sizing import BlockBytes, size_pools
from djl_python.engine.caches.states import StateCache
from djl_python.engine.caches.windows import WindowCache, most_blocks_held
from djl_python.engine.kernels.attention import first_block_read
from djl_python.engine.kernels.pages import BLOCK_TOKENS
from djl_python.engine.scheduler import Scheduler
from djl_python.engine.sequence import Chunk, TokenSequence
from protocol.config.settings import Options
from protocol.wire.generation import GenerationRequest

WINDOW, STEP = 40, 100
HELD = most_blocks_held(WINDOW, STEP)


class Memory(dict):
    def copy(self, source, target):
        self[target] = self[source]


class Simulation:
    """A state is the tokens that led to it. A block of keys is the tokens up to its last written one."""

    def __init__(self, window_blocks=999, slots=99, cached=99):
        self.windows = WindowCache(BlockPool(window_blocks, BLOCK_TOKENS, cached), Memory(), WINDOW, STEP)
        self.states = StateCache(BlockPool(slots, BLOCK_TOKENS, cached), Memory(), 256)
        self.scheduler = Scheduler(BlockPool(200, BLOCK_TOKENS, cached), STEP, 4, True, (self.windows, self.states))
        self.computed_tokens = 0

    def add(self, prompt, new_tokens=1):
        self.scheduler.add(sequence := TokenSequence(GenerationRequest(prompt_ids=prompt, max_new_tokens=new_tokens)))
        return sequence

    def step(self):
        has_work = not all(each.is_paused for each in (*self.scheduler.running, *self.scheduler.waiting))
        chunks = [self.with_drafts(chunk) for chunk in self.scheduler.schedule()]
        assert bool(chunks) == has_work
        for chunk in chunks:
            self.compute(chunk)
        for chunk in chunks:
            self.record(chunk)
        for cache in self.scheduler.layer_caches:
            for block in cache.pool.trim():
                cache.memory.pop(block, None)
        return chunks

    def with_drafts(self, chunk):
        drafts = (0, 0, 1, 0)[: chunk.end % 5]  # every answer is zeros
        has_room = drafts and chunk.sequence.is_decoding and self.scheduler.make_room(chunk.sequence, len(drafts))
        return dataclasses.replace(chunk, draft_tokens=drafts) if has_room else chunk

    def compute(self, chunk):
        sequence, (first, blocks) = chunk.sequence, chunk.sequence.window
        tokens = sequence.tokens[: chunk.start] + chunk.tokens
        self.computed_tokens += chunk.end - chunk.start
        assert not chunk.start or self.states.memory[sequence.slots.source] == tokens[: chunk.start]
        for length, slot in sequence.slots.saves(chunk.end, len(chunk.draft_tokens)):
            assert chunk.start < length <= len(tokens)
            self.states.memory[slot] = tokens[:length]
        assert first <= first_block_read(chunk.start, WINDOW)
        assert len(blocks) <= HELD
        for index in range(first, -(-len(tokens) // BLOCK_TOKENS)):
            end = (index + 1) * BLOCK_TOKENS
            if index * BLOCK_TOKENS < (known := min(end, chunk.start)):
                assert self.windows.memory[blocks[index - first]][:known] == tokens[:known]
            self.windows.memory[blocks[index - first]] = tokens[:end]

    def record(self, chunk):
        sequence = chunk.sequence
        self.scheduler.complete(chunk)
        for draft in (*chunk.draft_tokens, None) if not sequence.num_uncomputed else ():
            if sequence.append(0):
                self.scheduler.remove(sequence)
                return
            if draft != 0:
                return
            start = len(sequence.tokens) - 1
            self.scheduler.complete(Chunk(sequence, start, start + 1, start, is_accepted_draft=True))

    def finish(self):
        assert not all(self.step() for _ in range(5000)), "the scheduler makes no progress"

    def reused(self, prompt):
        before = self.scheduler.tokens_reused
        self.add(prompt)
        self.finish()
        return self.scheduler.tokens_reused - before


# Prompts are a few long runs, so that shared prefixes are common.
RUNS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 31, 32, 70, 200])), min_size=1, max_size=4)
ARRIVAL = st.tuples(RUNS.map(lambda runs: [token for token, count in runs for _ in range(count)]), st.integers(1, 70))


@settings(max_examples=150)
@given(
    st.builds(Simulation, st.integers(HELD, 3 * HELD), st.integers(2, 12), st.sampled_from([0, 3, 99])),
    st.lists(ARRIVAL | st.just("step") | st.integers(-10, 30), min_size=10, max_size=40),
)
def test_every_sequence_reads_its_own_state_and_window_and_ends(simulation, actions):
    sequences = []
    for action in actions:
        if action == "step":
            simulation.step()
        elif isinstance(action, tuple):
            sequences.append(simulation.add(*action))
        elif -len(sequences) <= action < 0:
            sequences[action].is_paused ^= True
        elif 0 <= action < len(sequences):
            simulation.scheduler.remove(sequences.pop(action))
    simulation.finish()
    for sequence in sequences:
        sequence.is_paused = False
    simulation.finish()
    assert all(each.generated == each.request.max_new_tokens for each in sequences)
    assert not any(each.pool.in_use for each in (simulation.scheduler, simulation.windows, simulation.states))


def test_the_next_turn_starts_from_the_answers_last_block_or_from_before_the_turn_marker():
    simulation, prompt = Simulation(), [1] * 100
    simulation.add(prompt, 100)
    simulation.finish()
    assert simulation.states.pool.touched - len(simulation.states.pool._free) == 3  # and none of the answer's others
    assert simulation.reused(prompt + [0] * 100 + [2]) == 192
    assert simulation.reused(prompt[:90] + [2] * 50) == 64


def test_a_shared_system_prompt_gets_a_snapshot_once_two_prompts_have_parted_there():
    simulation = Simulation()
    assert [simulation.reused([1] * 170 + [last] * 99) for last in (2, 3, 4)] == [0, 0, 160]


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation()
    for last in (2, 3, 4):
        simulation.add([1] * 192 + [last] * 99)
    simulation.finish()
    assert simulation.computed_tokens == 192 + 3 * 99


@pytest.mark.parametrize("cost", [BlockBytes(10, 50), BlockBytes(0, 60), BlockBytes(10, 50, 900)])
def test_short_memory_holds_a_longer_context_than_if_every_layer_kept_it(cost):
    budget, context = 30_000, 1024 * BLOCK_TOKENS
    sizes = size_pools(cost, 512, budget, context, Options())
    assert budget // (cost.pages + cost.windows) < 1024 <= sizes.pages
    assert sizes.windows >= most_blocks_held(512, Options().max_rolling_batch_prefill_tokens)
    assert sum(blocks * size for blocks, size in zip(sizes, cost, strict=False)) <= budget
