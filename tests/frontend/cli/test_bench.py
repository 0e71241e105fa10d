"""`rollserve bench`: its figures against a mock that moves its clock, and each API against the real server."""

import base64
import io
import json
import re
import threading
from types import SimpleNamespace

import pytest
from PIL import Image
from typer.testing import CliRunner

from frontend.cli.bench.plan import Level
from frontend.cli.bench.request import Fault, RequestResult
from frontend.cli.bench.summary import summarize
from frontend.cli.commands import app
from tests.mock_server import mock_server, skipped_sleeps
from tests.support import MINILM, Server, wait_until


@pytest.fixture
def bench(tmp_path):
    def run(url, *flags, status=0):
        result = CliRunner().invoke(app, ["bench", url, "--warmup=0", f"--json={tmp_path}/out.json", *map(str, flags)])
        assert (result.exit_code, isinstance(result.exception, SystemExit | None)) == (status, True), result.output
        run.output = re.sub(r"[\s│]+", " ", result.output)
        return json.loads((tmp_path / "out.json").read_text())["levels"] if status < 2 else None

    return run


def chunk(delta, finish_reason=None):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


def answer_at_once(exchange):
    exchange.reply()
    exchange.event(chunk({"content": "a"}, "stop") | {"generated_text": "a", "token": {}})


def answer_together(count):
    """No request gets its answer before `count` are open."""
    barrier = threading.Barrier(count, timeout=30)
    return lambda exchange: (barrier.wait(), answer_at_once(exchange))


def test_figures_match_known_delays(bench, monkeypatch):
    clock = SimpleNamespace(now=0, readings=[])
    clock.perf_counter = lambda: clock.readings.append(now := clock.now) or now
    monkeypatch.setattr("frontend.cli.bench.request.time", clock)

    def answer(exchange):
        """Five events that hold seven tokens, after a role that holds none."""
        exchange.reply()
        for delay, text in zip([1, 2, 2, 1, 1, 1], ["", *"ééééé"], strict=True):
            clock.now += delay
            exchange.event(chunk({"role": "assistant", "content": text}))
            wait_until(lambda: clock.now in clock.readings)
        exchange.event(chunk({}, "length"))
        exchange.event({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}})
        exchange.event(b"[DONE]")

    with mock_server(answer) as server:
        (level,) = bench(server.url, "--api=chat", "--concurrency=1", "--requests=3")
    assert [level[name] for name in ("succeeded", "input_tokens", "output_tokens", "seconds")] == [3, 33, 21, 24]
    assert (level["output_tokens_per_second"], level["requests_per_second"]) == (21 / 24, 3 / 24)
    assert [level[name]["p50"] for name in ("first_token", "second_token", "latency")] == [3, 5, 8]
    assert level["between_tokens"] == {"mean": 1.25, "p50": 1, "p90": 2, "p99": 2}
    assert "Second token, p99" in bench.output


def test_rates_count_the_time_of_overlapping_requests_once_and_no_failed_token():
    spans = (10, 14, None), (11, 15, None), (12, 18, Fault("503", "busy"))
    outcomes = [RequestResult(sent, ended, output_tokens=6, fault=fault) for sent, ended, fault in spans]
    summary = summarize(Level(3, concurrency=3), outcomes)
    assert (summary.seconds, summary.output_tokens_per_second, summary.latency.mean) == (8, 1.5, 4)


def test_each_level_has_its_clients_open_at_once_and_its_points_on_the_page(bench, tmp_path):
    answers = [answer_together(3)] * 6 + [answer_together(6)] * 6
    with mock_server(lambda exchange: answers.pop(0)(exchange)) as server:
        levels = bench(server.url, "--api=chat", "--concurrency=3,6", "--requests=6", f"--html={tmp_path}/out.html")
    assert [(level["concurrency"], level["succeeded"]) for level in levels] == [(3, 6), (6, 6)]
    page = (tmp_path / "out.html").read_text()
    assert (page.count("<circle"), "6 clients" in page, re.search(r"(src|href)=|url\(", page)) == (4, True, None)


def test_failures_are_counted_by_kind_and_saved(bench, tmp_path):
    def answer(exchange):
        match exchange.body["messages"][0]["content"]:
            case "busy" | "full":
                exchange.reply({"error": "<script>[/bold]\x1b[2J"}, 503)
            case "cut":
                exchange.reply()
                exchange.event(chunk({"content": "a"}))
            case "lost":
                exchange.reply()
                exchange.event({"error": "gone"})
            case "slow":
                exchange.rfile.read(1)  # until the client hangs up
            case "fine":
                answer_at_once(exchange)

    (tmp_path / "in.txt").write_text("busy\nfull\ncut\nlost\nslow\nhang up\nfine\n")
    files = f"--prompts={tmp_path}/in.txt", f"--failed={tmp_path}/failed.txt", f"--html={tmp_path}/out.html"
    with mock_server(answer) as server:
        (level,) = bench(server.url, "--api=chat", "--requests=7", "--timeout=1", "--api-key=hush", *files, status=1)
    assert level["errors"] == {"503": 2, "connection": 1, "reply": 1, "stream": 1, "timeout": 1}
    assert (level["succeeded"], level["output_tokens"], level["input_tokens"]) == (1, 1, None)
    assert sorted((tmp_path / "failed.txt").read_text().splitlines()) == [
        "busy",
        "cut",
        "full",
        "hang up",
        "lost",
        "slow",
    ]
    page = (tmp_path / "out.html").read_text()
    assert "&lt;script&gt;" in page
    assert "hush" not in page + (tmp_path / "out.json").read_text()
    assert server.seen[0].headers["Authorization"] == "Bearer hush"


def test_waves_wait_for_the_slowest_and_keep_the_remainder(bench):
    with mock_server(answer_at_once) as server, skipped_sleeps(server) as sleeps:
        bench(server.url, "--waves", "--wave-pause=400", "--concurrency=3", "--requests=7")
    assert (sleeps, len(server.seen)) == ([(400, 3), (400, 6)], 7)


def test_arrivals_keep_their_rate_and_do_not_wait_for_answers(bench):
    with mock_server(answer_together(50)) as server, skipped_sleeps(server) as sleeps:
        (level,) = bench(server.url, "--api=chat", "--rate=0.001", "--requests=50")
    assert level["succeeded"] == 50
    # With no time spent asleep, the last wait is for the whole schedule.
    assert sleeps[-1][0] == pytest.approx(49 / 0.001, rel=0.4)


def sent_by(bench, *flags):
    with mock_server(answer_at_once) as server:
        bench(server.url, "--requests=5", *flags)
    return [exchange.body for exchange in server.seen]


def test_a_seed_fixes_what_is_sent(bench):
    flags = "--input-tokens=3:9", "--output-tokens=1:50", "--top-k=5", "--stop=a", "--ignore-eos", '--extra={"n": 2}'
    one, again, other = (sent_by(bench, f"--seed={seed}", *flags) for seed in (1, 1, 2))
    assert one == again != other
    assert {len(body["prompt"].split()) for body in one} <= set(range(3, 10))
    assert one[0].items() >= {"top_k": 5, "stop": ["a"], "ignore_eos": True, "n": 2}.items()


def test_a_prompt_file_as_people_save_it(bench, tmp_path):
    (tmp_path / "clean").write_bytes("één\ntwo\u2028lines\nthree\n".encode())
    (tmp_path / "saved").write_bytes("\ufefféén \r\n\r\n  two\u2028lines\r\n \r\nthree".encode())
    clean = sent_by(bench, "--prompts", tmp_path / "clean")
    assert {body["prompt"] for body in clean} == {"één", "two\u2028lines", "three"}
    assert sent_by(bench, "--prompts", tmp_path / "saved") == clean
    for content, cause in (("één".encode("utf-16"), "UTF-8"), (b"\r\n", "no prompt")):
        (tmp_path / "saved").write_bytes(content)
        with mock_server(answer_at_once) as server:
            bench(server.url, "--prompts", tmp_path / "saved", status=2)
        assert cause in bench.output


def test_images(bench, tmp_path):
    def size_of(url):
        return Image.open(io.BytesIO(base64.b64decode(url.partition(";base64,")[2]))).size

    urls = [
        body["messages"][0]["content"][0]["image_url"]["url"]
        for body in sent_by(bench, "--api=chat", "--image-size=40")
    ]
    assert (len(set(urls)), size_of(urls[0])) == (5, (40, 40))
    Image.new("RGB", (3, 2)).save(tmp_path / "a.jpg")
    inputs = sent_by(bench, "--api=tgi", "--image", tmp_path / "a.jpg")[0]["inputs"]
    assert size_of(re.fullmatch(r"!\[\]\((data:image/jpeg;.*)\)[a-z ]+", inputs)[1]) == (3, 2)


@pytest.mark.parametrize(
    "flag",
    [
        "--concurrency=0",
        "--rate=nan",
        "--input-tokens=9:3",
        "--extra=[1]",
        "--batch=2",
        "--timeout=inf",
        "--api-key=a\nb",
        "--html=absent/a",
        "--prompts=absent",
    ],
)
def test_a_bad_flag_is_named_before_anything_is_sent(bench, flag):
    with mock_server(answer_at_once) as server:
        bench(server.url, flag, status=2)
    assert (flag.partition("=")[0] in bench.output, server.seen) == (True, [])


@pytest.fixture(scope="module")
def server(tiny_folder):
    with Server(tiny_folder, MINILM) as server:
        yield server


@pytest.mark.parametrize("stream", ["--stream", "--no-stream"])
@pytest.mark.parametrize("api", ["completions", "chat", "tgi"])
def test_token_counts_are_the_servers(bench, server, api, stream):
    before = server.metric("OutputTokens_sum")
    flags = (
        "--concurrency=2",
        "--requests=3",
        "--input-tokens=20",
        "--output-tokens=2:9",
        "--temperature=0",
        "--top-p=1",
    )
    (level,) = bench(server.url, f"--api={api}", stream, *flags)
    assert level["output_tokens"] == server.metric("OutputTokens_sum") - before > 3
    assert level["input_tokens"] in (range(150, 160) if api == "chat" else range(60, 64))
    assert bool(level["first_token"]) == (stream == "--stream")


@pytest.mark.parametrize("api", ["tei", "embeddings"])
def test_embeddings(bench, server, api):
    (level,) = bench(server.url, f"--api={api}", "--requests=3", "--batch=4", "--input-tokens=10")
    assert (level["input_tokens"], level["output_tokens"]) == (3 * 4 * 12, 0)
