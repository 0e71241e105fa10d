"""A server whose model says what a test tells it to. It has Qwen3.5's template, which opens the thought."""

import contextlib
import json

import anthropic
import ollama
import openai
import tokenizers

from tests.chat_formats import EOS, TEMPLATES
from tests.support import HANDLERS, MINILM, RERANKER, Server

KEY, OTHER_KEY = "one", "two"
CONTEXT = 4096
EDIT = {
    "type": "object",
    "properties": {"text": {"type": "string"}, "line": {"type": "integer"}},
    "required": ["text"],
    "additionalProperties": False,
}
CODE = "    x = 1\n"
ARGUMENTS = {"line": 7, "text": CODE}
THOUGHT = "Hm, é🦉.\n</think>\n\n"


def call_of(name, **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


CALL = call_of("edit", **ARGUMENTS)


def say(script):
    """Text for a prompt. At ⏸ the answer waits, inside `holding`."""
    return f"script:{script.encode().hex()}:"


def user(script):
    return [{"role": "user", "content": say(script)}]


@contextlib.contextmanager
def serve_scripted(folder, smol_folder):
    from tests.djl_python.engine.models import save_tiny_model

    tokenizer = tokenizers.Tokenizer.from_file(str(smol_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(
        ["<think>", "</think>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
    )
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "max_position_embeddings": CONTEXT}
    save_tiny_model(folder, "llama", eos_token_id=tokenizer.token_to_id(EOS), **sizes)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATES["qwen3_5_think"])
    (folder / "model.py").write_text((HANDLERS / "scripted" / "model.py").read_text())
    (folder / "serving.properties").write_text("option.served_model_name=scripted\noption.clamp_max_tokens=true\n")
    arguments = folder, MINILM, RERANKER, "--api-key", f"{KEY},{OTHER_KEY}"
    with Server(*arguments, settings={"keep_alive_interval": 1}, env={"SCRIPTED_FOLDER": str(folder)}) as server:
        server.folder = folder
        server.http.headers["authorization"] = f"Bearer {KEY}"
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)
        server.ollama = ollama.Client(server.url, headers={"authorization": f"Bearer {KEY}"})
        yield server


@contextlib.contextmanager
def holding(server):
    (hold := server.folder / "hold").touch()
    try:
        yield
    finally:
        hold.unlink()


def named_events(text):
    """The data of each event, with its name checked."""
    *events, rest = text.split("\n\n")
    pairs = [each.split("\n") for each in events]
    values = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert (rest, [name for name, _ in pairs]) == ("", [f"event: {each['type']}" for each in values])
    return values
