"""The live page in a browser, on a server that has an API key."""

import contextlib
import json
import math
import os
import re
import signal
import subprocess

import psutil
import pytest
from playwright.sync_api import expect

from djl_python.client import Client
from tests.browser import chromium
from tests.scripted import ARGUMENTS, CALL, EDIT, THOUGHT, say
from tests.scripted import KEY as SCRIPTED_KEY
from tests.support import Server, sse_events, wait_until

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert('$HOME')> <b>\"hi\"</b>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def server(root_folder):
    with Server("--api-key", KEY, settings={"option.max_rolling_batch_size": 4}, cwd=root_folder) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def locked_page(server, browser):
    """Whatever a test does, the page must throw nothing and ask no other server."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(f"{server.url}/ui")
        yield page
    assert faults == []


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Use key").click()


@pytest.fixture
def page(locked_page):
    enter_key(locked_page, KEY)
    expect(locked_page.locator("#status")).to_have_text("Healthy")
    return locked_page


def send(page, prompt, **fields):
    for name, value in ({"prompt": prompt, "temperature": 0, "max_tokens": 12} | fields).items():
        page.locator(f"[name={name}]").fill(str(value))
    with page.expect_request("**/v1/**") as request:
        page.get_by_role("button", name="Send").click()
    return request.value.post_data_json


def answer_on(page):
    expect(page.locator("#send")).to_be_enabled()
    return "".join(page.locator(".answer").last.locator(".token").all_text_contents())


def test_the_page_shows_nothing_without_the_key(server, locked_page):
    expect(locked_page.locator("#status")).to_have_text("Locked")
    enter_key(locked_page, "wröng ☃")
    expect(locked_page.locator("#key-error")).to_have_text("The API key is wrong. Enter a key that this server knows.")
    expect(locked_page.locator("#model option, #workers li")).to_have_count(0)
    assert server.http.get("/ui/state", headers={"Authorization": ""}).status_code == 401


def test_a_chat_with_probabilities(server, page):
    body = send(page, "Name a colour.", system="Be brief.")
    (choice,) = server.http.post("/v1/chat/completions", json=body | {"stream": False}).json()["choices"]
    assert answer_on(page) == choice["message"]["content"]

    page.locator(".token").first.hover()
    for rival in choice["logprobs"]["content"][0]["top_logprobs"]:
        expect(page.locator("#alternatives")).to_contain_text(
            f'"{rival["token"]}" {100 * math.exp(rival["logprob"]):.1f}%'
        )
    said = [message["content"] for message in send(page, "Another?")["messages"]]
    assert said == ["Be brief.", "Name a colour.", choice["message"]["content"], "Another?"]


def test_markup_stays_text_on_the_page_and_in_the_curl_command(page):
    page.get_by_label("Completion").check()
    send(page, f"{MARKUP}\n" * 4, max_tokens=30)
    assert MARKUP in (answer := answer_on(page))
    expect(page.locator("#transcript :is(img, b)")).to_have_count(0)

    page.get_by_role("button", name="Copy as curl").click()
    command = page.evaluate("navigator.clipboard.readText()")
    assert KEY not in command
    environment = os.environ | {"ROLLSERVE_API_KEY": KEY, "no_proxy": "127.0.0.1"}
    reply = subprocess.run(["bash", "-c", command], env=environment, capture_output=True, text=True, check=True)
    assert "".join(event["choices"][0]["text"] for event in sse_events(reply.stdout)[:-1]) == answer


def test_by_keyboard_alone(page):
    prompt = page.locator("[name=prompt]")
    expect(prompt).to_be_focused()
    page.get_by_label("Completion").check()
    page.locator("[name=stop]").fill(" 5, 7")  # which holds back " 5,"
    page.locator("[name=temperature]").fill("0")
    prompt.fill("1, 2, 3, 4,")
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".token").nth(6)).to_be_attached()
    expect(prompt).to_be_focused()
    for key in ("Tab", "Enter"):  # Send is disabled, so this is Stop
        page.keyboard.press(key)
    expect(page.locator("#send")).to_be_enabled()
    expect(prompt).to_be_focused()
    page.keyboard.press("Shift+Tab")
    for piece in (" ", "5", ",", " ", "6"):
        expect(page.locator("#alternatives")).to_contain_text(f'Picked "{piece}"')
        assert page.locator(".token:focus").text_content() == piece
        page.keyboard.press("ArrowRight")


def test_turns_outlast_a_change_of_mode_and_a_reload(page):
    for _ in range(2):
        send(page, "Count.\n" * 12, max_tokens=1, seed=2**53 + 1)
        answer = answer_on(page)
        expect(page.locator("#transcript .note").last).to_be_in_viewport()
        page.locator("#transcript").evaluate("element => element.scrollTop = 0")
    expect(page.locator("#transcript .note").last).to_have_text("The answer ends at the token limit.")
    page.locator("[name=max_tokens]").fill("7")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.locator("#curl")).to_have_text(re.compile(f'"max_tokens":7.*"seed":{2**53 + 1}}}'))
    page.get_by_label("Completion").check()
    expect(page.locator(".answer")).to_have_count(0)
    page.get_by_label("Chat").check()
    page.reload()
    assert (answer_on(page), page.locator(".answer").count()) == (answer, 2)


def test_an_error_is_shown_and_the_prompt_kept(page):
    send(page, "Hello", max_tokens=10**6)
    expect(page.locator("#error")).to_have_text(re.compile("max_tokens.*Change the message or the settings"))
    expect(page.locator("[name=prompt]")).to_have_value("Hello")


def test_stop_frees_the_slot(server, page):
    page.get_by_label("Completion").check()
    send(page, "1, 2, 3, 4,", max_tokens=8000)
    expect(page.locator(".token").nth(2)).to_be_attached()
    page.get_by_role("button", name="Stop").click()
    wait_until(server.is_at_rest, 10)


def test_slots_queue_and_workers_follow_the_server(server, page):
    with Client(server.url, api_key=KEY) as client:
        client.query_async({"query": ["a secret"] * 6}, ignore_eos=True, max_new_tokens=8000)
        expect(page.locator("#slots .running")).to_have_count(4)
        expect(page.locator("#running")).to_have_text("4 / 4")
        expect(page.locator("#queued")).to_have_text("2")
        send(page, "Me too")
        expect(page.locator("#transcript")).to_contain_text("Waiting in the queue")
        page.get_by_role("button", name="Stop").click()
        for figure in ("#rate", "#kv"):
            expect(page.locator(figure)).to_have_text(re.compile("[1-9]"))
        assert "secret" not in server.http.get("/ui/state").text

        server.workers[0].kill()
        expect(page.locator("#crashes")).to_have_text("1 crash")
        expect(page.locator("#workers li")).to_have_text(re.compile("up4 running"))
    expect(page.locator("#slots .running")).to_have_count(0)
    expect(page.locator("#slots rect").nth(3)).to_be_attached()
    expect(page.locator("#rate")).to_have_text("0")


@pytest.mark.parametrize(("width", "columns"), [(360, 1), (1280, 2)])
def test_layout(page, width, columns):
    page.set_viewport_size({"width": width, "height": 800})
    send(page, "w" * 300, max_tokens=2)
    page.get_by_role("button", name="Copy as curl").click()
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert len({card.bounding_box()["x"] for card in page.locator("main .card").all()}) == columns


def test_a_drain_a_death_and_a_return_with_another_key(browser, tiny_folder):
    with browser.new_context() as context, Server(tiny_folder, "--api-key", KEY) as first:
        (page := context.new_page()).goto(f"{first.url}/ui/")
        enter_key(page, KEY)
        page.get_by_label("Completion").check()
        (worker := first.workers[0]).suspend()
        send(page, "a")
        expect(page.locator("#slots .running")).to_have_count(1)
        first.process.terminate()
        expect(page.locator("#status")).to_have_text("Draining")
        first.stop(signal.SIGKILL)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()
        expect(page.locator("#workers li")).to_have_text(re.compile("unknown$"))
        expect(page.locator("#running")).to_have_text("?")
        expect(page.locator("#error")).to_contain_text("cannot be reached")
        with Server(tiny_folder, "--api-key", "new", "--port", first.port):
            expect(page.get_by_label("API key")).to_be_focused()
            enter_key(page, "new")
            expect(page.locator("#status")).to_have_text("Healthy")
            expect(page.locator("#slots rect")).to_have_count(0)
            expect(page.locator("#error")).to_be_empty()


def test_a_thought_a_call_and_its_result(browser, scripted):
    with browser.new_context() as context:
        (page := context.new_page()).goto(f"{scripted.url}/ui")
        enter_key(page, SCRIPTED_KEY)
        tools = json.dumps([{"type": "function", "function": {"name": "edit", "parameters": EDIT}}])
        send(page, say(THOUGHT + CALL), tools=tools, max_tokens=200)
        expect(page.locator("#transcript .note")).to_contain_text("tool's result")
        expect(page.locator(".thought")).to_have_text("ThoughtHm, é🦉.")
        name, _, arguments = page.locator(".call").text_content().partition(" ")
        assert (name, json.loads(arguments)) == ("edit", ARGUMENTS)
        _, said, result = send(page, "Done")["messages"]
        assert result == {"role": "tool", "tool_call_id": said["tool_calls"][0]["id"], "content": "Done"}
