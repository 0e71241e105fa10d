"""SmolVLM through the server, against transformers."""

import http.server
import json
import threading

import openai
import pytest
import torch
import transformers
from huggingface_hub import InferenceClient
from PIL import Image

from tests.pictures import data_url, drawing, saved
from tests.support import SMOL_VLM, Server, in_parallel, model_folder, sse_events

ONE_TILE = {"do_image_splitting": False}  # else each picture is 17, which takes half a minute
QUESTION, TOKENS, MOST_BYTES = "What shape is this, and what colour?", 12, 50_000
CIRCLE, SQUARE = drawing("ellipse", "red"), drawing("rectangle", "blue")
CIRCLE_URL, SQUARE_URL = data_url(saved(CIRCLE)), data_url(saved(SQUARE))


class Host(http.server.ThreadingHTTPServer):
    """Serves the circle, and remembers what it was asked."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HostHandler)
        self.address, self.asked = f"127.0.0.1:{self.server_port}", []
        threading.Thread(target=self.serve_forever, daemon=True).start()


class HostHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, is_redirect, target = self.path.partition("/to/")
        self.send_response(302 if is_redirect else 404 if self.path == "/missing" else 200)
        self.send_header("Location", f"http://{target}")
        self.end_headers()
        self.wfile.write(bytes(MOST_BYTES + 1) if self.path == "/large" else saved(CIRCLE))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    with Host() as listed, Host() as unlisted:
        yield listed, unlisted
        listed.shutdown()
        unlisted.shutdown()


@pytest.fixture(scope="module")
def server(hosts):
    options = {
        "mm_processor_kwargs": json.dumps(ONE_TILE),
        "allowed_media_domains": hosts[0].address,
        "max_image_bytes": MOST_BYTES,
        "max_image_pixels": 10**6,
        "max_images": 3,
        "max_model_len": 200,
    }
    with Server(SMOL_VLM, settings={f"option.{key}": value for key, value in options.items()}) as server:
        yield server


def messages(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def chat(server, *urls, path="/v1/chat/completions", **more):
    body = {"messages": messages(*urls), "max_tokens": TOKENS, "temperature": 0, "logprobs": True}
    return server.http.post(path, json=body | more)


def text_of(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


@pytest.fixture(scope="module")
def expected():
    """For the circle, the square and no picture: the answer of transformers, and the length of the prompt."""
    folder = model_folder(SMOL_VLM)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    answers = []
    for images in ([CIRCLE], [SQUARE], []):
        content = [{"type": "image"}] * len(images) + [{"type": "text", "text": QUESTION}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        inputs = processor(text=prompt, images=images or None, return_tensors="pt", **ONE_TILE)
        length = inputs.input_ids.shape[1]
        ids = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, length:]
        answers.append((processor.decode(ids, skip_special_tokens=True), length))
    return answers


def test_pictures_and_text_in_one_batch_get_the_answers_of_transformers(server, expected):
    requests = [[CIRCLE_URL], [SQUARE_URL], []]
    with server.raw_request("/v1/completions", {"prompt": "1, 2,", "max_tokens": 190, "ignore_eos": True}):
        together = in_parallel(lambda urls: chat(server, *urls), requests)
    assert [(text_of(reply), reply.json()["usage"]["prompt_tokens"]) for reply in together] == expected
    assert expected[0][0] != expected[1][0]
    # Now each is alone, and its prefix is cached.
    found = server.metric("PrefixCacheHitTokens_total")
    assert [chat(server, *urls).json()["choices"] for urls in requests] == [each.json()["choices"] for each in together]
    assert server.metric("PrefixCacheHitTokens_total") == found + 2 * 64


def test_every_dialect_takes_a_picture(server, expected):
    (answer, length), inputs = (
        expected[0],
        f"<|im_start|>User:![]({CIRCLE_URL}){QUESTION}<end_of_utterance>\nAssistant:",
    )
    *_, last = InferenceClient(server.url).text_generation(
        inputs, max_new_tokens=TOKENS, details=True, stream=True, return_full_text=False
    )
    assert (last.generated_text, last.details.input_length) == (answer, length)
    assert (
        server.invoke({"inputs": inputs, "parameters": {"max_new_tokens": TOKENS}}).json()["generated_text"] == answer
    )
    on_djl = chat(server, CIRCLE_URL, path="/invocations")
    assert (text_of(on_djl), on_djl.json()["usage"]["prompt_tokens"]) == (answer, length)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    chunks = client.chat.completions.create(
        model=SMOL_VLM, messages=messages(CIRCLE_URL), max_tokens=TOKENS, temperature=0, stream=True
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer


def test_a_bad_image_fails_alone(server, expected):
    cases = {
        "truncated": [data_url(saved(CIRCLE)[:400])],
        "none of PNG": [data_url(saved(CIRCLE.resize((9, 9)), "BMP"))],
        "data URL of an image cannot be read": ["data:image/png;base64,A"],
        "option.max_image_bytes": [data_url(bytes(MOST_BYTES + 1))],
        "option.max_image_pixels": [data_url(saved(Image.new("1", (1001, 1000))))],
        "one side is over 200 times": [data_url(saved(Image.new("1", (9000, 1))))],
        "option.max_images": [CIRCLE_URL] * 4,
        "leaves no room for an answer": [CIRCLE_URL] * 3,
        "must be a data, http or https URL": ["file:///picture.png"],
    }
    good, *bad = in_parallel(lambda urls: chat(server, *urls), [[SQUARE_URL], *cases.values()])
    assert text_of(good) == expected[1][0]
    for cause, reply in zip(cases, bad, strict=True):
        error = reply.json()["error"]
        assert (reply.status_code, error["param"][:-1]) == (400, "messages.0.content."), error
        assert cause in error["message"]

    for inputs, cause in (("![](data:image/png;base64,AAAA)", "damaged"), (f"<image>![]({CIRCLE_URL})", "2 times")):
        reply = server.http.post("/generate", json={"inputs": inputs})
        assert (reply.status_code, cause in reply.json()["error"]) == (422, True)
        assert cause in server.invoke({"inputs": inputs}).json()["error"]


def test_an_answer_ends_where_the_images_leave_no_more_room(server):
    reply = chat(server, CIRCLE_URL, SQUARE_URL, max_tokens=None, ignore_eos=True).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (200, "length")


def test_only_listed_hosts_are_asked(server, hosts, expected):
    listed, unlisted = hosts
    assert text_of(chat(server, f"http://{listed.address}/circle")) == expected[0][0]
    for url, cause in (
        (f"http://{unlisted.address}/circle", "not in option.allowed_media_domains"),
        (f"http://{listed.address}@{unlisted.address}/circle", "not in option.allowed_media_domains"),
        (f"http://{listed.address}/to/{unlisted.address}/circle", "answered 302"),
        (f"http://{listed.address}/missing", "answered 404"),
        (f"http://{listed.address}/large", "option.max_image_bytes"),
    ):
        assert cause in chat(server, url).json()["error"]["message"]
    assert not unlisted.asked


def test_the_model_sees_a_picture_in_a_tools_result(server):
    def answer(url):
        source = {"type": "base64", "data": url.partition(",")[2]}
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": source}]}
        turns = ("user", "Look."), ("assistant", [call]), ("user", [result, {"type": "text", "text": QUESTION}])
        body = {"messages": [{"role": role, "content": content} for role, content in turns], "temperature": 0}
        return server.http.post("/v1/messages", json=body | {"max_tokens": 20}).json()["content"][0]["text"].lower()

    assert "square" in answer(SQUARE_URL)


@pytest.mark.thorough
def test_a_stream_about_a_picture_outlives_its_worker(server):
    path = "/v1/chat/completions"
    body = {"messages": messages(CIRCLE_URL), "max_tokens": 60, "seed": 1, "ignore_eos": True}
    whole = text_of(server.http.post(path, json=body))
    stream = server.open_stream(path, body | {"stream": True})
    head = stream.read(1)
    server.workers[0].kill()
    events = sse_events((head + stream.read()).decode())[:-1]
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in events) == whole
    assert server.metric("ResumedRequests_total") == 1
