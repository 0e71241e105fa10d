"""The rolling batch's bookkeeping, against a handler that knows only positions."""

from hypothesis import given, settings
from hypothesis import strategies as st

from frontend.batching.rolling_batch import RollingBatch
from frontend.failures import BatchFailed
from frontend.job import Job
from protocol.batch import encode_map, split_positions
from protocol.messages import Reply


class Handler:
    """Answers a body with its bytes, one in each step."""

    def __init__(self):
        self.active = []

    def step(self, properties, content):
        if properties.get("reset_rollingbatch"):
            self.active = []
        bodies = [value for key, value in content if key.endswith(".data")]
        assert len(bodies) == int(properties["batch_size"])
        assert [bool(body) for body in bodies] == [index >= len(self.active) for index in range(len(bodies))]
        self.active += bodies[len(self.active) :]
        for index in split_positions(properties.get("cancelled_items")):
            self.active[index] = b""
        items = [encode_map({"data": left[:1], "last": len(left) <= 1}) for left in self.active]
        self.active = [left[1:] for left in self.active if len(left) > 1]
        return Reply(id=1, content=[("", item) for item in items])


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.lists(st.integers(1, 6), max_size=3), st.sets(st.integers(0, 20)), st.integers(0, 9))),
    st.booleans(),
)
def test_each_request_gets_its_own_output_and_ends_once(steps, can_cancel):
    batch, handler, bodies, left_early = RollingBatch(4), Handler(), {}, set()
    for lengths, leavers, luck in [*steps, *[([], set(), 1)] * 6]:
        newcomers = []
        for length in lengths[: batch.free_slots]:
            body = bytes([len(bodies)]) * length
            newcomers.append(job := Job({}, [("data", body)]))
            bodies[job] = body
        reply = handler.step(*batch.next_step(newcomers, can_cancel))
        for index, job in enumerate(bodies):
            if index in leavers and not job.has_ended:
                job.end()
                left_early.add(job)
        batch.apply(reply if luck else Reply(id=1, code=424))

    assert batch.free_slots == 4
    for job, body in bodies.items():
        received = b"".join(job.take())
        assert job.has_ended
        assert body.startswith(received)
        assert received == body or job in left_early or isinstance(job.failure, BatchFailed)
