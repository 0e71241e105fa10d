"""A short run of `benchmarks/chaos.py`."""

from benchmarks import chaos


def test_chaos(tiny_folder):
    verdicts, counters = chaos.run(tiny_folder, requests=150, faults=4, seed=1, client_timeout=1.5)
    assert {"equal", "left"} <= verdicts.keys() <= {"equal", "left", "dropped"}
    assert counters["WorkerRestarts"] >= 3  # a worker that was frozen last may have had no more work
    assert counters["ResumedRequests"] > counters["BlamedRequests"] == 0
