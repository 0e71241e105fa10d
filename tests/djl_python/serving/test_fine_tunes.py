"""A server on a checkpoint as fine-tuning leaves it: its configs lack the tokenizer's EOS, and a run may diverge."""

import json
import shutil

import pytest
import torch

from tests.adapters import save_adapter
from tests.djl_python.engine.models import save_tiny_model
from tests.djl_python.engine.weights.test_checkpoints import EMBEDDING, edit_weights, spoil
from tests.support import Server, write_model

LISTED, END_OF_TURN = 0, 2  # <|endoftext|> and <|im_end|>


@pytest.fixture(scope="module")
def folder(tmp_path_factory, smol_folder):
    folder = save_tiny_model(tmp_path_factory.mktemp("tuned"), "llama", vocab_size=49152, eos_token_id=LISTED)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smol_folder / name, folder)
    # The tokenizer adds a padding token that the model has no embedding for, which must not trouble a grammar.
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"pad_token": "[PAD]"}))
    save_adapter(folder / "adapters" / "red", folder)
    return write_model(folder, enable_lora=True)


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder) as server:
        yield server


def chat(server, **fields):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "temperature": 0} | fields
    reply = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    choice = reply["choices"][0]
    return choice["message"]["content"], choice["finish_reason"], reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("adapter", [{}, {"model": "red"}])
@pytest.mark.parametrize("ending", [LISTED, END_OF_TURN])
def test_an_answer_ends_at_either_eos(server, adapter, ending):
    fields = adapter | {"logit_bias": {ending: 100}}
    assert chat(server, **fields) == ("", "stop", 1)
    assert chat(server, guided_regex="a+", **fields)[1:] == ("stop", 2)
    assert chat(server, ignore_eos=True, **fields)[1:] == ("length", 9)


def test_an_adapters_answer_ends_at_its_own_eos_too(server, folder, tmp_path):
    src, ending = shutil.copytree(folder / "adapters" / "red", tmp_path / "own"), 3  # <repo_name>
    (src / "tokenizer_config.json").write_text('{"eos_token": "<repo_name>"}')
    server.http.post("/adapters", params={"name": "own", "src": str(src)}).raise_for_status()
    reasons = [chat(server, model=name, logit_bias={ending: 100})[1] for name in ("own", "red")]
    assert reasons == ["stop", "length"]
    assert chat(server, model="own", logit_bias={ending: 100}, guided_regex="a+")[1:] == ("stop", 2)


def test_an_adapter_that_holds_nan_is_refused(server, folder, tmp_path):
    src = shutil.copytree(folder / "adapters" / "red", tmp_path / "diverged")
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    edit_weights(src / "adapter_model.safetensors", spoil(name, torch.nan))
    reply = server.http.post("/adapters", params={"name": "diverged", "src": str(src)})
    assert (reply.status_code, f"{name} holds NaN" in reply.text) == (400, True)


def test_a_reload_to_weights_that_hold_nan_fails_and_the_old_worker_goes_on(server, folder):
    before, workers = chat(server), server.workers
    edit_weights(folder / "model.safetensors", spoil(EMBEDDING, torch.nan))
    reply = server.http.post(f"/models/{folder.name}/reload")
    assert (reply.status_code, f"{EMBEDDING} holds NaN" in reply.text) == (500, True)
    assert (chat(server), workers[0].is_running()) == (before, True)
