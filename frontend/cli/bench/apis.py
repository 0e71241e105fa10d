"""How each API is asked, and where its replies say what they counted."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from frontend.cli.bench.plan import Api, BenchPlan
from frontend.cli.bench.workload import BenchRequest

Json = dict[str, Any]


class Reading(NamedTuple):
    """What a reply, or one event of a stream, tells. The counts are totals so far."""

    has_token: bool = False
    is_last: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None


class Wire(NamedTuple):
    ask: Callable[[BenchPlan, BenchRequest], tuple[str, Json]]  # the path and the body
    read: Callable[[Any, Mapping[str, str]], Reading]  # raises if the reply is not this API's


def _ask_openai(plan: BenchPlan, task: BenchRequest) -> Json:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if plan.stream else {}
    return _model(plan) | {"max_tokens": task.new_tokens, "seed": task.seed} | streaming | plan.sampling | plan.extra


def _ask_completions(plan: BenchPlan, task: BenchRequest) -> tuple[str, Json]:
    return "/v1/completions", {"prompt": task.texts[0]} | _ask_openai(plan, task)


def _ask_chat(plan: BenchPlan, task: BenchRequest) -> tuple[str, Json]:
    parts = [{"type": "image_url", "image_url": {"url": task.image}}, {"type": "text", "text": task.texts[0]}]
    messages = [{"role": "user", "content": parts if task.image else task.texts[0]}]
    return "/v1/chat/completions", {"messages": messages} | _ask_openai(plan, task)


def _ask_tgi(plan: BenchPlan, task: BenchRequest) -> tuple[str, Json]:
    # TGI refuses the neutral values of some options, and samples as soon as it is given any.
    neutral = ("top_p", 1), ("typical_p", 1), ("top_k", 0)
    sampling = {name: value for name, value in plan.sampling.items() if (name, value) not in neutral}
    if sampling.get("temperature") == 0:
        sampling = {name: sampling[name] for name in sampling.keys() - {"temperature", "top_k", "top_p", "typical_p"}}
    parameters = {"max_new_tokens": task.new_tokens, "seed": task.seed, "do_sample": "temperature" in sampling}
    inputs = f"![]({task.image}){task.texts[0]}" if task.image else task.texts[0]
    body = {"inputs": inputs, "parameters": parameters | {"details": True} | sampling | plan.extra}
    return "/generate_stream" if plan.stream else "/generate", _model(plan) | body


def _ask_embeddings(plan: BenchPlan, task: BenchRequest) -> tuple[str, Json]:
    return "/v1/embeddings", _model(plan) | {"input": task.texts} | plan.extra


def _ask_tei(plan: BenchPlan, task: BenchRequest) -> tuple[str, Json]:
    return "/embed", _model(plan) | {"inputs": task.texts} | plan.extra


def _model(plan: BenchPlan) -> Json:
    return {"model": plan.model} if plan.model else {}


def _read_openai(reply: Json, _: Mapping[str, str]) -> Reading:
    choices, usage = reply["choices"], reply.get("usage") or {}
    # A chat opens with a chunk that holds only the role, which some servers send before they have computed anything.
    said = [
        choice.get("text") or any(value for key, value in choice.get("delta", {}).items() if key != "role")
        for choice in choices
    ]
    is_last = any(choice.get("finish_reason") for choice in choices)
    return Reading(any(said), is_last, usage.get("prompt_tokens"), usage.get("completion_tokens"))


def _read_tgi(reply: Json, headers: Mapping[str, str]) -> Reading:
    details = reply.get("details") or {}
    prompt_tokens = details.get("input_length") or _count_in(headers, "x-prompt-tokens")
    return Reading(
        "token" in reply, reply.get("generated_text") is not None, prompt_tokens, details.get("generated_tokens")
    )


def _read_embeddings(reply: Json, _: Mapping[str, str]) -> Reading:
    return Reading(False, bool(reply["data"]), (reply.get("usage") or {}).get("prompt_tokens"), 0)


def _read_tei(reply: list[list[float]], headers: Mapping[str, str]) -> Reading:
    return Reading(False, bool(reply[0]), _count_in(headers, "x-compute-tokens"), 0)


def _count_in(headers: Mapping[str, str], name: str) -> int | None:
    return int(headers[name]) if name in headers else None


WIRES = {
    Api.COMPLETIONS: Wire(_ask_completions, _read_openai),
    Api.CHAT: Wire(_ask_chat, _read_openai),
    Api.TGI: Wire(_ask_tgi, _read_tgi),
    Api.EMBEDDINGS: Wire(_ask_embeddings, _read_embeddings),
    Api.TEI: Wire(_ask_tei, _read_tei),
}
