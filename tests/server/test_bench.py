"""`rollserve bench`: its figures against a mock with known delays, and each API against the real server."""

import base64
import io
import itertools
import json
import re
import time

import pytest
from PIL import Image
from typer.testing import CliRunner

from frontend.cli import app
from tests.mock_server import mock_server
from tests.support import MINILM, Server

FIRST, SECOND, LATER = 0.3, 0.2, 0.1  # seconds before each token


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


def answer_slowly(exchange):
    """Five events that hold seven tokens, after a head and a role that come at once."""
    exchange.reply()
    exchange.event(chunk({"role": "assistant", "content": ""}))
    began = time.monotonic()
    for due in itertools.accumulate([FIRST, SECOND, LATER, LATER, LATER]):
        time.sleep(max(0, began + due - time.monotonic()))
        exchange.event(chunk({"content": "é"}))
    exchange.event(chunk({}, "length"))
    exchange.event({"choices": [], "usage": {"prompt_tokens": 11, "completion_tokens": 7}})
    exchange.event(b"[DONE]")


def answer_at_once(exchange):
    exchange.arrived = time.monotonic()
    exchange.reply()
    exchange.event(chunk({"content": "a"}, "stop") | {"generated_text": "a", "token": {}})


def test_figures_match_known_delays(bench, tmp_path):
    with mock_server(answer_slowly) as server:
        levels = bench(server.url, "--api=chat", "--concurrency=3,6", "--requests=6", f"--html={tmp_path}/out.html")
    for level, rounds in zip(levels, (2, 1), strict=True):
        assert (level["succeeded"], level["input_tokens"], level["output_tokens"]) == (6, 66, 42)
        assert level["output_tokens_per_second"] == pytest.approx(42 / (0.8 * rounds), rel=0.25)
        assert level["requests_per_second"] == pytest.approx(6 / level["seconds"])
        for name, seconds in (("first_token", FIRST), ("second_token", FIRST + SECOND), ("latency", 0.8)):
            assert seconds <= level[name]["p50"] < seconds + LATER
        gaps = level["between_tokens"]
        assert (gaps["p50"], gaps["p90"]) == pytest.approx((LATER, SECOND), abs=0.045)
    page = (tmp_path / "out.html").read_text()
    assert (page.count("<circle"), "6 clients" in page, re.search(r"(src|href)=|url\(", page)) == (4, True, None)
    assert "Second token, p99" in bench.output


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
                time.sleep(2)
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
    with mock_server(answer_at_once) as server:
        bench(server.url, "--waves", "--wave-pause=0.4", "--concurrency=3", "--requests=7")
    times = sorted(exchange.arrived for exchange in server.seen)
    assert [later - earlier >= 0.4 for earlier, later in itertools.pairwise(times)] == [False, False, True] * 2


def test_arrivals_do_not_wait_for_answers(bench):
    with mock_server(answer_slowly) as server:
        (level,) = bench(server.url, "--api=chat", "--rate=50", "--requests=50")
    assert level["seconds"] - 0.8 == pytest.approx(1, abs=0.5)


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
