"""LoRA adapters through the server: the routes, each dialect's way to choose one, and restarts."""

import json
import shutil

import openai
import pytest
import transformers
from huggingface_hub import InferenceClient

from tests.adapters import save_adapter, with_peft
from tests.support import Server, in_parallel, sse_events, wait_until, write_model

PROMPT, HEADER = "The harbour at night", "X-Amzn-SageMaker-Adapter-Identifier"
COLOURS = "red", "blue", "green", "grey"
GREEDY = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_folder):
    folder = write_model(tmp_path_factory.mktemp("adapted"), model_id=tiny_folder, enable_lora="true", max_loras=3)
    for seed, name in enumerate(COLOURS):
        save_adapter(folder / "adapters" / name, tiny_folder, seed, r=2 + seed)
    (folder / "adapters" / ".ipynb_checkpoints").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as server:
        yield server


@pytest.fixture(scope="module")
def expected(folder, tiny_folder):
    """What PEFT answers with each adapter, and with none."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_folder)
    prompt, texts = tokenizer(PROMPT, return_tensors="pt"), {}
    for name in (*COLOURS, None):
        model = with_peft(tiny_folder, name and folder / "adapters" / name)
        ids = model.generate(**prompt, max_new_tokens=12, do_sample=False)
        texts[name] = tokenizer.decode(ids[0], clean_up_tokenization_spaces=False).removeprefix(PROMPT)
    assert len(set(texts.values())) == len(texts)
    return texts


def complete(server, model, **more):
    reply = server.http.post("/v1/completions", json={"model": model, "prompt": PROMPT} | GREEDY | more)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["text"]


def register(server, name, src, **more):
    return server.http.post("/adapters", params={"name": name, "src": str(src)} | more)


def test_more_adapters_than_places_each_give_what_peft_gives(server, expected):
    names = [*expected] * 3
    assert in_parallel(lambda name: complete(server, name), names) == [expected[name] for name in names]


def test_every_dialect_chooses_an_adapter(server, expected):
    lmi = {"inputs": PROMPT, "parameters": {"max_new_tokens": 12}}
    for path in ("/invocations", "/generate"):
        for name, options in (
            ("red", {"json": lmi | {"adapters": "red"}}),
            ("blue", {"json": lmi | {"adapters": ["blue"]}}),
            ("green", {"json": lmi | {"adapters": "red"}, "headers": {HEADER: "green"}}),
            ("grey", {"json": lmi, "params": {"adapter": "grey"}}),
            ("red", {"json": lmi | {"parameters": {"max_new_tokens": 12, "adapter_id": "red"}}}),
        ):
            assert server.http.post(path, **options).json()["generated_text"] == expected[name]
    whole = InferenceClient(server.url).text_generation(PROMPT, max_new_tokens=12, adapter_id="blue")
    assert whole == PROMPT + expected["blue"]

    client, chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), [{"role": "user", "content": PROMPT}]
    base, *adapters = client.models.list().data
    assert {(each.id, each.parent) for each in adapters} == {(name, base.id) for name in COLOURS}
    red, plain = (client.chat.completions.create(model=name, messages=chat, **GREEDY) for name in ("red", base.id))
    assert red.model == "red"
    assert red.choices[0].message.content != plain.choices[0].message.content
    on_djl = server.invoke({"model": "red", "messages": chat} | GREEDY).json()
    assert on_djl["choices"][0]["message"]["content"] == red.choices[0].message.content


def test_an_unknown_name_is_an_error_in_every_dialect(server):
    for path, body, headers, status in (
        ("/invocations", {"inputs": "a", "adapters": "rde"}, {}, 424),
        ("/invocations", {"inputs": "a", "parameters": {"adapter_id": "rde"}}, {}, 424),
        ("/invocations", {"messages": [{"role": "user", "content": "a"}]}, {HEADER: "rde"}, 424),
        ("/generate", {"inputs": "a", "parameters": {"adapter_id": "rde"}}, {}, 422),
        ("/v1/completions", {"prompt": "a", "model": "rde"}, {}, 404),
        ("/v1/completions", {"prompt": "a"}, {HEADER: "rde"}, 400),
    ):
        reply = server.http.post(path, json=body, headers=headers)
        assert (reply.status_code, "rde" in reply.text) == (status, True)
    for path in ("/invocations", "/generate"):
        assert "must be the name of one" in server.http.post(path, json={"inputs": "a", "adapters": {"a": 1}}).text


def test_the_routes(server, folder, expected, tmp_path):
    src, path = shutil.copytree(folder / "adapters" / "red", tmp_path / "pink"), f"/models/{folder.name}/adapters"
    options = {"params": {"name": "pink", "src": str(src), "preload": "false"}}
    reply = server.http.post(path, headers={"X-Amzn-SageMaker-Adapter-Alias": "Rose"}, **options)
    assert reply.json() == {"status": "Adapter Rose registered"}
    assert server.http.post(path, **options).status_code == 409
    described = {"name": "pink", "src": str(src), "preload": False, "pin": False}
    assert server.http.get(f"{path}/pink").json() == described
    assert server.http.get("/adapters", params={"next_page_token": 4}).json() == {"adapters": [described]}
    assert server.http.get(path, params={"limit": 1}).json()["nextPageToken"] == "1"
    assert complete(server, "pink") == expected["red"]

    shutil.copytree(folder / "adapters" / "blue", src, dirs_exist_ok=True)
    assert server.http.post(f"{path}/pink/update", params={"pin": "true"}).json() == {"status": "Adapter Rose updated"}
    assert complete(server, "pink") == expected["blue"]
    for change in ({"pin": "false"}, {"src": str(tmp_path)}):
        reply = server.http.post(f"{path}/pink/update", params=change)
        assert (reply.status_code, reply.json()["message"].partition(":")[0]) == (400, *change)

    assert server.http.delete(f"{path}/pink").json() == {"status": "Adapter Rose unregistered"}
    for method, ending in (("GET", ""), ("DELETE", ""), ("POST", "/update")):
        assert server.http.request(method, f"{path}/pink{ending}").status_code == 404
    assert server.invoke({"inputs": "a", "adapters": "pink"}).status_code == 424


def test_pinned_adapters_stay_in_memory_and_leave_a_place(server, folder, expected, tmp_path):
    for name, pin in (("first", True), ("second", True), ("loose", False)):
        src = shutil.copytree(folder / "adapters" / "red", tmp_path / name)
        assert register(server, name, src, pin=pin).status_code == 200
        shutil.rmtree(src)
    assert "option.max_loras is 3" in register(server, "third", "adapters/red", pin=True).json()["message"]
    assert [complete(server, name) for name in ("loose", "blue", "first")] == [
        expected[name] for name in ("red", "blue", "red")
    ]
    evicted = server.http.post("/v1/completions", json={"model": "loose", "prompt": "a"})
    assert (evicted.status_code, "'loose' cannot be loaded" in evicted.text) == (424, True)
    for name in ("first", "second", "loose"):
        server.http.delete(f"/adapters/{name}").raise_for_status()


def test_a_bad_registration_changes_nothing(server, folder, tiny_folder, tmp_path):
    before = server.http.get("/adapters").json()
    for name, src, status, cause in (
        ("high", save_adapter(tmp_path / "high", tiny_folder, r=17), 400, "option.max_lora_rank"),
        ("nowhere", tmp_path / "nowhere", 404, "adapter_config.json"),
        ("remote", "s3://bucket/key", 400, "src: must be a folder"),
        ("a b", "adapters/red", 400, "name"),
        (folder.name, "adapters/red", 409, "the model itself"),
    ):
        reply = register(server, name, src)
        assert (reply.status_code, cause in reply.json()["message"]) == (status, True), reply.text
    assert server.http.get("/adapters").json() == before


def test_an_adapter_brings_its_tokenizer_and_chat_template(server, folder, tiny_folder, tmp_path):
    src = shutil.copytree(folder / "adapters" / "red", tmp_path / "own")
    definition = json.loads((tiny_folder / "tokenizer.json").read_bytes())
    vocabulary = definition["model"]["vocab"]
    cat, dog = vocabulary["cat"], vocabulary["dog"]
    vocabulary |= {"cat": dog, "dog": cat}
    (src / "tokenizer.json").write_text(json.dumps(definition))
    (src / "chat_template.jinja").write_text("{{ messages[0].content }}")
    register(server, "own", src).raise_for_status()

    chat = {"model": "own", "messages": [{"role": "user", "content": "cat"}]}
    assert server.http.post("/tokenize", json=chat).json()["tokens"] == [dog]
    answer = complete(server, "red", prompt="dog")
    for path in ("/v1/chat/completions", "/invocations"):
        assert server.http.post(path, json=chat | GREEDY).json()["choices"][0]["message"]["content"] == answer
    assert complete(server, "own", prompt="a", logit_bias={cat: 100}, max_tokens=1) == "dog"
    assert complete(server, "own", guided_choice=["cat"]) == "cat"
    server.http.delete("/adapters/own").raise_for_status()


def test_adapters_outlive_a_worker_a_reload_and_reach_a_new_worker(server, folder, expected):
    register(server, "late", "adapters/green").raise_for_status()
    body = {"model": "late", "prompt": PROMPT, "max_tokens": 1500, "seed": 1, "ignore_eos": True}
    whole = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
    stream = server.open_stream("/v1/completions", body | {"stream": True})
    head = stream.read(1)
    server.workers[0].kill()
    assert "".join(each["choices"][0]["text"] for each in sse_events((head + stream.read()).decode())[:-1]) == whole
    assert server.metric("ResumedRequests_total") == 1

    server.http.post(f"/models/{folder.name}/reload").raise_for_status()
    server.http.put(f"/models/{folder.name}", params={"min_worker": 2}).raise_for_status()
    wait_until(lambda: len(server.workers) == 2)
    register(server, "later", "adapters/grey").raise_for_status()
    answers = in_parallel(lambda name: complete(server, name), ["late", "later", "red"] * 6)
    assert answers == [expected["green"], expected["grey"], expected["red"]] * 6


def test_a_bad_adapter_in_the_folder_stops_the_start(tiny_folder, tmp_path):
    (write_model(tmp_path, model_id=tiny_folder, enable_lora="true") / "adapters" / "empty").mkdir(parents=True)
    assert "The adapter 'empty' cannot be served: there is no file" in Server(tmp_path).failure()


HANDLER = """
from djl_python import Output

known = {}

def handle(inputs):
    return None if inputs.is_empty() else Output().add_as_json(known)

def register_adapter(inputs):
    if inputs.get_property("name") == "teapot":
        return Output().error("It is a teapot", 418)
    known[inputs.get_property("name")] = inputs.get_property("src"), inputs.get_as_string("flavour")
    return Output(message="registered")
"""


def test_a_handler_of_ones_own_gets_the_calls(tmp_path):
    models = write_model(tmp_path / "own", HANDLER, enable_lora="true"), write_model(tmp_path / "off", HANDLER)
    with Server(*models) as server:

        def post(model, name):
            return server.http.post(f"/models/{model}/adapters", params={"name": name, "src": "/x", "flavour": "mint"})

        assert post("own", "tea").status_code == 200
        assert (post("own", "teapot").status_code, post("off", "tea").status_code) == (418, 400)
        assert "option.enable_lora" in server.http.get("/models/off/adapters").text
        assert server.http.post("/predictions/own", json={}).json() == {"tea": ["/x", "mint"]}
