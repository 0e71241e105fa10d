"""No request keeps another from a step's tokens, places or blocks."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_python.engine.caches.blocks import BlockPool
from djl_python.engine.pacing import Pacer
from djl_python.engine.scheduler import Scheduler
from djl_python.engine.sequence import Chunk, TokenSequence
from protocol.wire.generation import GenerationRequest, Sampling
from tests.djl_python.engine.models import open_engine, save_tiny_model
from tests.djl_python.engine.test_scheduler import ARRIVAL, Simulation


def add_group(simulation, prompts, new_tokens, group=1):
    sequences = [simulation.add(prompt, new_tokens) for prompt in prompts]
    for sequence in sequences:
        sequence.group = group
    return sequences


@pytest.mark.parametrize("cached", [0, 200])
def test_a_newcomer_gets_its_first_token_in_one_step_beside_long_prompts(cached):
    simulation = Simulation(blocks=400, cache_blocks=400)
    simulation.add([3] * (cached + 1), 1)
    simulation.finish()
    long_ones = [simulation.add([token] * 150, 1) for token in (5, 6, 7)]
    simulation.step()
    newcomer = simulation.add([3] * cached + [4] * 6, 1)
    simulation.step()
    assert (newcomer.generated, long_ones[0].num_computed) == (1, 16 + 10)


def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_each_step():
    simulation = Simulation(blocks=200)
    long_one = simulation.add([7] * 80, 1)
    for step in range(10):
        for token in range(2):
            simulation.add([step + 10, token] * 3, 1)
        simulation.step()
    assert long_one.generated == 1


def test_prompts_of_one_length_are_read_in_order():
    simulation = Simulation()
    first, second = (simulation.add([token] * 20, 1) for token in (5, 6))
    assert [(chunk.sequence, chunk.rows) for chunk in simulation.step()] == [(first, 16)]
    assert [(chunk.sequence, chunk.rows) for chunk in simulation.step()] == [(first, 4), (second, 12)]


@pytest.mark.parametrize("blocks", [16, 200], ids=["blocks run out", "places run out"])
def test_a_request_of_many_prompts_makes_way(blocks):
    simulation = Simulation(blocks=blocks)
    many = add_group(simulation, [[token] * 5 for token in range(20)], 30)
    for _ in range(6):
        simulation.step()
    newcomer = simulation.add([99] * 8, 5)
    for step in range(5):
        simulation.step()
        assert newcomer.generated == step + 1
    simulation.finish()
    assert {each.generated for each in many} == {30}


@settings(max_examples=150)
@given(
    st.builds(Simulation, st.integers(8, 20), st.sampled_from([0, 2, 99]), st.integers(1, 24), st.integers(1, 6)),
    st.lists(st.tuples(ARRIVAL, st.integers(1, 3)) | st.just("step"), min_size=10, max_size=40),
)
def test_every_sequence_of_every_group_ends(simulation, actions):
    sequences = []
    for action in actions:
        if action == "step":
            simulation.step()
        else:
            sequences.append(sequence := simulation.add(*action[0]))
            sequence.group = action[1]
    simulation.finish()
    assert all(each.generated == each.request.max_new_tokens for each in sequences)
    assert simulation.pool.in_use == 0


def test_many_answers_leave_a_stream_its_place_and_fork_one_prompt_at_a_time(tmp_path):
    def many(token):
        sampling = Sampling(temperature=1)
        fields = {"max_new_tokens": 9, "ignore_eos": True, "stop_ids": [300], "min_new_tokens": 9}
        return GenerationRequest(prompt_ids=[token] * 5, sequences=64, sampling=sampling, group=1, **fields)

    with open_engine(save_tiny_model(tmp_path, "llama"), max_num_seqs=8, max_speculative_tokens=0) as engine:
        answers = [sequence for token in range(6) for sequence in engine.add(many(token))]
        assert len({id(sequence.named) for sequence in answers}) == 6
        (stream,) = engine.add(GenerationRequest(prompt_ids=[9], max_new_tokens=400, ignore_eos=True))
        for step in range(200):
            engine.step()
            assert stream.generated == step + 1
            assert engine.scheduler.pool.in_use <= 64 + 8 + len(stream.blocks)


@pytest.mark.parametrize(("cache_blocks", "forked"), [(40, 3), (0, 19)])
def test_answers_that_must_wait_for_a_place_copy_no_block_if_the_prompt_is_cached(cache_blocks, forked):
    scheduler = Scheduler(BlockPool(40, 4, cache_blocks), 16, max_sequences=4)
    scheduler.add(leader := TokenSequence(GenerationRequest(prompt_ids=[1] * 11, max_new_tokens=2, sequences=20)))
    scheduler.complete(*scheduler.schedule())
    assert sum(scheduler.fork(leader, leader.sibling(index)) for index in range(1, 20)) == forked
    assert (scheduler.pool.in_use, len(scheduler.waiting)) == (3 + forked, 19 - forked)


def test_an_answer_on_a_cache_of_its_own_is_charged_for_the_whole_prompt():
    scheduler = Scheduler(BlockPool(8, 4, 0), 16, 8)
    scheduler.add(leader := TokenSequence(GenerationRequest(prompt_ids=[1] * 11, max_new_tokens=1, sequences=3)))
    scheduler.complete(*scheduler.schedule())
    assert [scheduler.fork(leader, leader.sibling(index), shares_blocks=False) for index in (1, 2)] == [True, False]


def streams(count, depth, first_rank=0):
    sequences = [TokenSequence(GenerationRequest(prompt_ids=[0] * depth, max_new_tokens=9)) for _ in range(count)]
    for rank, sequence in enumerate(sequences, first_rank):
        sequence.num_computed, sequence.rank, sequence.blocks = depth, rank, [0]
        sequence.append(0)
    return sequences


@pytest.mark.parametrize(("depth", "has_bystander", "kept"), [(8000, True, 7), (8000, False, 31), (10, True, 32)])
def test_deep_answers_of_one_request_are_thinned_out_only_beside_another(depth, has_bystander, kept):
    pacer = Pacer(0.25)
    pacer.record([Chunk(streams(1, 100)[0], 0, 100, 99)], 0.2)
    assert len(pacer.plan(streams(has_bystander, 10) + streams(31, depth))[0]) == kept


def test_a_prompt_that_is_scored_is_read_more_slowly():
    pacer = Pacer(0.25)
    pacer.record([Chunk(streams(1, 100)[0], 0, 100, 99)], 0.2)
    plain, scored = (
        pacer.plan(
            [
                *streams(1, 10),
                TokenSequence(GenerationRequest(prompt_ids=[0] * 300, max_new_tokens=1, score_prompt=scores)),
            ]
        )[1]
        for scores in (False, True)
    )
    assert 0.45 < scored / plain < 0.6
