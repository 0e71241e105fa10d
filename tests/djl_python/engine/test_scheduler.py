"""The scheduler and the block pool, with a model that only records what each block holds."""

from hypothesis import given, settings
from hypothesis import strategies as st

from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.scheduler import Scheduler
from djl_python.engine.sequence import TokenSequence
from protocol.wire.generation import GenerationRequest

BLOCK = 4


class Simulation:
    def __init__(self, blocks=64, cache_blocks=64, step_tokens=16, max_sequences=8):
        self.pool = BlockPool(blocks, BLOCK, cache_blocks)
        self.scheduler = Scheduler(self.pool, step_tokens, max_sequences)
        self.step_tokens, self.max_sequences = step_tokens, max_sequences
        self.slots = {}  # a key depends on its whole prefix, so that is what a slot holds
        self.logits_read = {}
        self.computed_tokens = 0

    def add(self, prompt, new_tokens, score_prompt=False):
        sequence = TokenSequence(
            GenerationRequest(prompt_ids=prompt, max_new_tokens=new_tokens, score_prompt=score_prompt)
        )
        self.scheduler.add(sequence)
        self.logits_read[sequence] = []
        return sequence

    def step(self):
        has_work = not all(each.is_paused for each in (*self.scheduler.running, *self.scheduler.waiting))
        chunks = self.scheduler.schedule()
        assert bool(chunks) == has_work
        assert sum(len(chunk.tokens) for chunk in chunks) <= self.step_tokens
        assert len(chunks) <= self.max_sequences
        assert not any(chunk.sequence.is_paused for chunk in chunks)
        assert self.pool.in_use == len({block for each in self.scheduler.running for block in each.blocks})
        assert self.pool.touched <= self.pool.capacity
        for chunk in chunks:
            if chunk.sequence.is_decoding and self.scheduler.make_room(chunk.sequence, draft_tokens := chunk.end % 7):
                self.slots |= {self.slot(chunk, chunk.end + ahead): "a wrong guess" for ahead in range(draft_tokens)}
            self.computed_tokens += len(chunk.tokens)
            self.slots |= {
                self.slot(chunk, at): chunk.sequence.tokens[: at + 1] for at in range(chunk.start, chunk.end)
            }
        for chunk in chunks:
            sequence = chunk.sequence
            assert all(self.slots[self.slot(chunk, at)] == sequence.tokens[: at + 1] for at in range(chunk.end))
            self.scheduler.complete(chunk)
            self.logits_read[sequence] += chunk.logit_positions
            if not sequence.num_uncomputed and sequence.append(sum(sequence.tokens) % 2):
                self.scheduler.remove(sequence)
        trimmed = self.pool.trim()
        self.slots = {slot: held for slot, held in self.slots.items() if slot[0] not in trimmed}
        assert self.pool.touched <= self.pool.in_use + self.pool.cache_blocks
        return chunks

    def finish(self):
        for _ in range(5000):
            if not self.step():
                return
        raise AssertionError("the scheduler makes no progress")

    @staticmethod
    def slot(chunk, position):
        return chunk.sequence.blocks[position // BLOCK], position % BLOCK


# Two token values make shared prefixes common.
ARRIVAL = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=20), st.integers(1, 12), st.booleans())


@settings(max_examples=300)
@given(
    st.builds(Simulation, st.integers(8, 20), st.sampled_from([0, 2, 99]), st.integers(1, 24), st.integers(1, 6)),
    st.lists(ARRIVAL | st.just("step") | st.integers(-10, 30), min_size=10, max_size=50),
)
def test_every_sequence_reads_its_own_keys_and_ends(simulation, actions):
    sequences, cancelled = [], set()
    for action in actions:
        if action == "step":
            simulation.step()
        elif isinstance(action, tuple):
            sequences.append(simulation.add(*action))
        elif -len(sequences) <= action < 0:
            sequences[action].is_paused ^= True
        elif 0 <= action < len(sequences):
            simulation.scheduler.remove(sequences[action])
            cancelled.add(sequences[action])
    simulation.finish()
    assert all(each.is_paused or each.generated == each.request.max_new_tokens for each in set(sequences) - cancelled)
    for sequence in sequences:
        sequence.is_paused = False
    simulation.finish()
    assert simulation.pool.in_use == 0
    for sequence in set(sequences) - cancelled:
        first = 0 if sequence.request.score_prompt else len(sequence.request.prompt_ids) - 1
        assert sequence.generated == sequence.request.max_new_tokens
        assert simulation.logits_read[sequence] == list(range(first, len(sequence.tokens) - 1))


def test_a_long_prompt_shares_each_step_with_running_streams():
    simulation = Simulation()
    stream = simulation.add([5], 20)
    simulation.step()
    prompt = simulation.add([7] * 100, 1)
    for _ in range(6):
        assert [(chunk.sequence, len(chunk.tokens)) for chunk in simulation.step()] == [(stream, 1), (prompt, 15)]


def test_requests_that_arrive_together_compute_their_prefix_once():
    simulation = Simulation(step_tokens=64)
    for last in range(5):
        simulation.add([*range(40), last], 1)
    simulation.finish()
    assert simulation.computed_tokens == 40 + 5


def test_an_abandoned_prefill_caches_only_what_it_computed():
    simulation = Simulation()
    abandoned = simulation.add(list(range(50)), 1)
    simulation.step()
    simulation.scheduler.remove(abandoned)
    simulation.add(list(range(50)), 1)
    assert simulation.step()[0].start == 16


def test_finished_prompts_do_not_grow_the_pool_past_the_cache_limit():
    simulation = Simulation(blocks=1000, cache_blocks=10)
    for first in range(50):
        simulation.add([first] * 12, 1)
        simulation.finish()
    assert simulation.pool.touched == 10


def test_the_cache_keeps_its_prefixes_beside_requests_that_hold_more_than_its_limit():
    simulation = Simulation(blocks=1000, cache_blocks=10)
    long = simulation.add([1] * 200, 100)
    for prompt in ([2] * 13, [3] * 13, [2] * 13):
        short = simulation.add(prompt, 1)
        while not (short.generated and long.generated):
            simulation.step()
    assert simulation.scheduler.tokens_reused == 12
