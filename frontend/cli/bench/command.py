"""The command's flags. Every other command imports this, so what takes time to import waits for a run."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Exit, Option

from frontend.cli.bench.plan import Api, BenchPlan, Level
from protocol.errors import InvalidRequest
from protocol.remote import read_target

_MOST = 10**6  # of requests in a level, of tokens in a prompt, and of seconds


def _panel(name: str) -> Any:
    return lambda text, *flags, **rest: Option(*flags, help=text, rich_help_panel=name, **rest)


_server, _load, _work, _sampling, _output = map(_panel, ("Server", "Load", "Workload", "Sampling", "Output"))


def bench(
    url: Annotated[str, Argument(help="The server's root.")] = "http://127.0.0.1:8080",
    api: Annotated[Api, _server("tgi and tei are Hugging Face's; the rest are OpenAI's.")] = Api.COMPLETIONS,
    model: Annotated[str | None, _server("The model field of each request.")] = None,
    api_key: Annotated[str | None, _server("Sent as a bearer token.", envvar="ROLLSERVE_BENCH_API_KEY")] = None,
    timeout: Annotated[float, _server("Seconds that a request may take.", min=0.001, max=_MOST)] = 600,
    concurrency: Annotated[str | None, _load("Clients, or a sweep such as 1,4,16.", show_default="1")] = None,
    rate: Annotated[str | None, _load("Instead, Poisson arrivals per second, or a sweep.")] = None,
    requests: Annotated[int | None, _load("For each level.", min=1, max=_MOST, show_default="16, or more")] = None,
    waves: Annotated[bool, _load("All clients start together, and wait for the slowest.", "--waves")] = False,
    wave_pause: Annotated[float, _load("Seconds between waves.", min=0, max=_MOST)] = 0,
    warmup: Annotated[int, _load("Requests sent first, and not counted.", min=0, max=_MOST)] = 1,
    seed: Annotated[int, _load("Fixes prompts, lengths, arrivals and sampling.")] = 0,
    prompts: Annotated[Path | None, _work("A UTF-8 file with a prompt on each line.")] = None,
    input_tokens: Annotated[str, _work("Without a file: random words in a prompt, as N or MIN:MAX.")] = "64",
    output_tokens: Annotated[str, _work("The most new tokens, as N or MIN:MAX.")] = "64",
    batch: Annotated[int, _work("Texts in an embedding request.", min=1, max=10**4)] = 1,
    image: Annotated[list[Path] | None, _work("Add this picture to prompts. May be repeated.")] = None,
    image_size: Annotated[int | None, _work("Add a random picture this many pixels wide.", min=1, max=4096)] = None,
    stream: Annotated[bool, _work("Token times need a stream.")] = True,
    temperature: Annotated[float | None, _sampling("0 is greedy. Unset options are the server's.", min=0)] = None,
    top_k: Annotated[int | None, _sampling("Keep the k likeliest tokens.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest, up to this mass.")] = None,
    min_p: Annotated[float | None, _sampling("Keep those with this share of the best one's chance.")] = None,
    typical_p: Annotated[float | None, _sampling("Keep the most typical, up to this mass.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("1 is neutral.")] = None,
    frequency_penalty: Annotated[float | None, _sampling("0 is neutral.")] = None,
    presence_penalty: Annotated[float | None, _sampling("0 is neutral.")] = None,
    stop: Annotated[list[str] | None, _sampling("A stop string. May be repeated.")] = None,
    ignore_eos: Annotated[bool, _sampling("Always generate --output-tokens. Not in TGI.", "--ignore-eos")] = False,
    extra: Annotated[str, _sampling("A JSON object of more fields; for TGI, of parameters.")] = "{}",
    json_file: Annotated[Path | None, _output("Write the figures as JSON; - is standard output.", "--json")] = None,
    html_file: Annotated[Path | None, _output("Write a report that needs no other file.", "--html")] = None,
    failed_file: Annotated[Path | None, _output("Write the prompts that failed, as a prompt file.", "--failed")] = None,
) -> None:
    """Measure any TGI, TEI or OpenAI server under load. Exits with 1 if any request fails."""
    from frontend.cli.bench.run import Outputs, run

    try:
        target = read_target(url, api_key)
    except InvalidRequest as invalid:
        raise BadParameter(invalid.problem, param_hint="URL" if invalid.field == "url" else "--api-key") from None
    _require(not (rate and (concurrency or waves)), "--rate", "cannot be combined with --concurrency or --waves")
    _require(api in (Api.CHAT, Api.TGI) or not (image or image_size), "--api", "must be chat or tgi to send images")
    _require(batch == 1 or not api.generates, "--batch", "needs --api embeddings or tei")
    if rate:
        levels = [Level(requests or max(16, min(_MOST, round(10 * each))), rate=each) for each in _read_rates(rate)]
    else:
        levels = [Level(requests or max(16, 4 * each), each) for each in _read_clients(concurrency or "1")]
    sampling = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "typical_p": typical_p,
        "repetition_penalty": repetition_penalty,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
        "stop": stop or None,
        "ignore_eos": ignore_eos or None,
    }
    plan = BenchPlan(
        *(*target, api, model, levels, waves, wave_pause, warmup, timeout, seed),
        prompt_file=prompts,
        input_tokens=_read_range("--input-tokens", input_tokens),
        output_tokens=_read_range("--output-tokens", output_tokens),
        texts_per_request=batch,
        images=image or [],
        image_size=image_size,
        stream=stream and api.generates,
        sampling={name: value for name, value in sampling.items() if value is not None},
        extra=_read_object("--extra", extra),
    )
    raise Exit(0 if run(plan, Outputs(json_file, html_file, failed_file)) else 1)


def _require(holds: object, flag: str, problem: str) -> None:
    if not holds:
        raise BadParameter(problem, param_hint=flag)


def _read_clients(text: str) -> list[int]:
    is_valid = all(re.fullmatch(r" *[1-9]\d{0,4} *", part) for part in text.split(","))
    _require(is_valid, "--concurrency", "must be whole numbers from 1 to 99999, as in 1,4,16")
    return [int(part) for part in text.split(",")]


def _read_rates(text: str) -> list[float]:
    try:
        rates = [float(part) for part in text.split(",")]
    except ValueError:
        rates = [0]
    _require(all(0 < each < math.inf for each in rates), "--rate", "must be numbers above 0, as in 0.5,2,8")
    return rates


def _read_range(flag: str, text: str) -> range:
    ends = [int(part) if part.strip().isdecimal() else 0 for part in text.split(":", 1)]
    _require(1 <= ends[0] <= ends[-1] <= _MOST, flag, f"must be N or MIN:MAX, from 1 to {_MOST}")
    return range(ends[0], ends[-1] + 1)


def _read_object(flag: str, text: str) -> dict[str, Any]:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError):
        raise BadParameter("must be a JSON object", param_hint=flag) from None
