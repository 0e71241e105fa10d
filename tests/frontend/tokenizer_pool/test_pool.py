"""The pool, with real threads and processes. Work that is sent to a process has to be defined at the top level."""

import asyncio
import contextlib
import os
import signal
from functools import partial

import pytest
import tokenizers

from frontend.failures import Failure, ServiceUnavailable
from frontend.tokenizer_pool.pool import TokenizerPool
from frontend.tokenizer_pool.tokenizer_set import AdapterTokenizer
from protocol.config.settings import Options
from protocol.errors import InvalidRequest
from tests.support import ROOT, in_parallel, wait_until

WORDS = "ping", "a", "b", "c"


def definition(words=WORDS):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "ping"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return tokenizer.to_str().encode()


@pytest.fixture
def make_pool(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with contextlib.ExitStack() as pools:

        def make(kind, size=1, **options):
            settings = Options.parse({"tokenizer_pool_type": kind, "tokenizer_pool_size": size} | options)
            return pools.enter_context(contextlib.closing(TokenizerPool(definition(), 5, settings)))

        yield make


def run(pool, work):
    return asyncio.run(pool.run(None, work))


def process_id(_):
    return os.getpid()


def die_at_first(times, tally, _):
    """A panic ends a process too, since nothing there catches it."""
    with tally.open("a") as file:
        file.write("x")
    if len(tally.read_text()) <= times:
        raise SystemExit(3)
    return "done"


def wait_for(file, _):
    file.with_suffix(".begun").touch()
    wait_until(file.exists)


both_kinds = pytest.mark.parametrize("kind", ["thread", "process"])


@both_kinds
def test_more_callers_than_workers_all_get_their_own_ids(make_pool, kind):
    pool = make_pool(kind, 2)
    texts = ["a b c " * count for count in range(1, 200, 10)]

    async def encode_all():
        return await asyncio.gather(*map(pool.encode_async, texts))

    expected = [[1, 2, 3] * count for count in range(1, 200, 10)]
    assert in_parallel(pool.encode, texts) == asyncio.run(encode_all()) == expected
    assert (pool.ping(), pool.pool_size) == (True, 2)


@both_kinds
def test_adapters_and_length_limits(make_pool, kind, tmp_path):
    pool = make_pool(kind)
    own, plain, broken = (
        AdapterTokenizer(name, tmp_path / name, limit) for name, limit in (("o", 9), ("p", None), ("b", None))
    )
    for adapter, content in ((own, definition(WORDS[::-1])), (broken, b"{")):
        adapter.folder.mkdir()
        (adapter.folder / "tokenizer.json").write_bytes(content)

    pools = pool, *(asyncio.run(pool.bound_to(each)) for each in (own, plain))
    assert [each.encode("a c") for each in pools] == [[1, 3], [2, 0], [1, 3]]
    assert [each.max_input_len for each in pools] == [5, 9, 5]
    assert len(pools[1].encode("a " * 6, field="inputs")) == 6
    with pytest.raises(InvalidRequest, match="inputs: has 6 tokens; the limit is 5") as refusal:
        pool.encode("a " * 6, field="inputs")
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(InvalidRequest, match="the tokenizer of b"):
        asyncio.run(pool.bound_to(broken))
    pool.check_health()


@both_kinds
def test_one_death_is_retried_and_two_fail_the_call_until_a_fresh_member_answers(make_pool, kind, tmp_path):
    pool = make_pool(kind)
    assert run(pool, partial(die_at_first, 1, tmp_path / "once")) == "done"
    pool.check_health()

    with pytest.raises(Failure, match=r"failed twice in a row: .* 3") as failure:
        run(pool, partial(die_at_first, 9, tmp_path / "always"))
    assert (failure.value.status, (tmp_path / "always").read_text()) == (500, "xx")
    with pytest.raises(Failure, match="twice"):
        pool.check_health()
    wait_until(lambda: not pool.failure)  # with no call of ours
    assert pool.encode("b") == [2]


def test_a_process_that_hangs_is_replaced(make_pool):
    pool = make_pool("process")
    os.kill(stopped := run(pool, process_id), signal.SIGSTOP)
    pool._workers[0]._socket.settimeout(0.1)  # as an option, it would also be too short for a process to start
    assert run(pool, process_id) != stopped
    with pytest.raises(ProcessLookupError):
        os.kill(stopped, 0)


def test_a_cancelled_call_keeps_its_member_until_the_work_ends(make_pool, tmp_path):
    pool = make_pool("process")

    async def cancel_then_encode():
        call = asyncio.create_task(pool.run(None, partial(wait_for, tmp_path / "go")))
        await asyncio.to_thread(wait_until, (tmp_path / "go.begun").exists)
        call.cancel()
        following = asyncio.create_task(pool.encode_async("c"))
        assert not (await asyncio.wait([following], timeout=0.1))[0]
        (tmp_path / "go").touch()
        return await following

    assert asyncio.run(cancel_then_encode()) == [3]


def test_closing_ends_the_processes_and_leaves_nobody_waiting(make_pool, tmp_path):
    pool = make_pool("process")
    worker = run(pool, process_id)

    async def close_while_busy():
        calls = asyncio.gather(
            pool.run(None, partial(wait_for, tmp_path / "go")), pool.encode_async("a"), return_exceptions=True
        )
        await asyncio.to_thread(wait_until, (tmp_path / "go.begun").exists)
        pool.close()
        return await calls

    assert [type(outcome) for outcome in asyncio.run(close_while_busy())] == [ServiceUnavailable] * 2
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
    with pytest.raises(ServiceUnavailable):
        pool.encode("a")
