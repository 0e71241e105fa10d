"""The built-in handler, stopped after any step and started again from the journal."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from djl_python.huggingface import HuggingFaceService
from djl_python.worker.conversion import to_input, to_reply
from frontend.batching.rolling_step import Step, read_items
from frontend.jobs.job import Job
from protocol.wire import batch
from protocol.wire.generation import GenerationRequest, Sampling, decode_events
from protocol.wire.grammar import Grammar

OWL = {10813: 20, 116: 20, 226: 20, 227: 20, 2644: 20}  # pieces of characters that span tokens, and " cat"

GRAMMARS = [None, None, Grammar(field="regex", regex="(é|🦉| cat){3}[0-9]{4}")]


@pytest.fixture(scope="module")
def service(tiny_folder):
    service = HuggingFaceService()
    options = {"rolling_batch": "auto", "max_rolling_batch_prefill_tokens": "5", "threads": "1"}
    service.initialize({"model_dir": str(tiny_folder)} | options)
    return service


def run(service, job, cuts=(), pauses=()):
    """The job's output. After each step in `cuts` the handler loses all its state."""
    output, is_new = [], True
    for number in range(10_000):
        step = Step(0, [job]) if is_new else Step(1, [])
        step.add_journals()
        step.properties |= {batch.RESET: "true"} if is_new else {}
        step.mark(batch.PAUSED, [0] * (number in pauses))
        (item,) = read_items(to_reply(0, service.inference(to_input(step.properties, step.content))), 1)
        assert not item.error
        job.journal.events += item.events
        job.journal.memo = item.memo or job.journal.memo
        output += decode_events(item.events) if job.is_typed and item.events else item.data
        if item.last:
            assert service.rolling_batch.generator.engine.scheduler.pool.in_use == 0
            return sorted(output, key=lambda event: (not event.in_prompt, event.sequence)) if job.is_typed else output
        is_new = number in cuts
    raise AssertionError("it never ended")


steps = st.sets(st.integers(0, 40), min_size=3)


@settings(max_examples=40)
@given(st.integers(0, 99), st.integers(1, 3), st.booleans(), st.integers(0, 6), steps, steps, st.sampled_from(GRAMMARS))
def test_typed_events_are_those_of_an_undisturbed_run(service, seed, sequences, keeps, minimum, cuts, pauses, grammar):
    request = GenerationRequest(
        prompt_ids=list(range(500, 512)),
        max_new_tokens=20,
        min_new_tokens=minimum,
        sequences=sequences,
        sampling=Sampling(temperature=1, seed=seed, logit_bias=OWL, frequency_penalty=0.2, repetition_penalty=1.01),
        stop_strings=[" cat cat", "t\N{REPLACEMENT CHARACTER} c"],
        keep_stop_string=keeps,
        top_logprobs=2,
        score_prompt=True,
        grammar=grammar,
    )
    undisturbed, disturbed = (Job({}, [("data", request.encode())], is_typed=True) for _ in range(2))
    assert run(service, disturbed, cuts, pauses) == run(service, undisturbed)


@settings(max_examples=15)
@given(st.integers(0, 99), st.booleans(), steps, steps)
def test_formatted_bytes_are_those_of_an_undisturbed_run(service, seed, stream, cuts, pauses):
    parameters = {"do_sample": True, "logit_bias": OWL, "stop": " cat cat cat", "details": True, "top_n_tokens": 1}
    body = {"inputs": "a b c d e f g h", "parameters": parameters | {"decoder_input_details": True}, "stream": stream}
    undisturbed, disturbed = (Job({}, [("data", json.dumps(body).encode())]) for _ in range(2))
    undisturbed.seed = disturbed.seed = seed
    assert run(service, disturbed, cuts, pauses) == run(service, undisturbed)
