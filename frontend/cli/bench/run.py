"""A whole run: warm up, measure each level, and write what was asked for."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import uvloop
from rich.console import Console
from tqdm import tqdm
from typer import BadParameter

from frontend.cli.bench import report
from frontend.cli.bench.load import apply_load
from frontend.cli.bench.plan import BenchPlan, Level
from frontend.cli.bench.request import RequestResult, send
from frontend.cli.bench.summary import Summary, summarize
from frontend.cli.bench.workload import BenchRequest, Workload
from protocol import RELEASE
from protocol.system.resources import raise_descriptor_limit

_STANDARD_OUTPUT = Path("-")


class Outputs(NamedTuple):
    json: Path | None
    html: Path | None
    failed: Path | None


def run(plan: BenchPlan, outputs: Outputs) -> bool:
    """Whether every request succeeded. After Ctrl-C, those that had ended are still reported."""
    _check_writable(outputs)
    raise_descriptor_limit()
    measured: list[list[RequestResult]] = []
    try:
        uvloop.run(_measure(plan, Workload(plan), measured))
    except KeyboardInterrupt:
        print("Interrupted. These are the requests that had ended.", file=sys.stderr)
    summaries = [summarize(level, outcomes) for level, outcomes in zip(plan.levels, measured, strict=False) if outcomes]
    failed = [text for outcomes in measured for outcome in outcomes for text in outcome.failed_texts]
    _write(outputs, _describe(plan), summaries, failed)
    return sum(summary.succeeded for summary in summaries) == sum(level.requests for level in plan.levels)


def _check_writable(outputs: Outputs) -> None:
    """Now, so that no long run is lost to a typing error."""
    for flag, file in outputs._asdict().items():
        if (
            file
            and file != _STANDARD_OUTPUT
            and (file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK))
        ):
            raise BadParameter(f"cannot write {file}", param_hint=f"--{flag}")


async def _measure(plan: BenchPlan, workload: Workload, measured: list[list[RequestResult]]) -> None:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {plan.api_key}"} if plan.api_key else None,
        timeout=aiohttp.ClientTimeout(total=plan.timeout),
    ) as session:
        for task in workload.tasks("warm-up", plan.warmup):
            await send(session, plan, task)
        for index, level in enumerate(plan.levels):
            measured.append([])
            await _measure_level(session, plan, level, workload.tasks(str(index), level.requests), measured[-1])


async def _measure_level(
    session: aiohttp.ClientSession,
    plan: BenchPlan,
    level: Level,
    tasks: Iterator[BenchRequest],
    outcomes: list[RequestResult],
) -> None:
    async def send_and_note(task: BenchRequest) -> None:
        outcomes.append(await send(session, plan, task))
        bar.update()

    with tqdm(total=level.requests, desc=str(level), unit="request", leave=False, disable=None) as bar:
        await apply_load(plan, level, tasks, send_and_note)


def _describe(plan: BenchPlan) -> dict[str, Any]:
    """Without the key, since reports are passed around."""
    settings = {name: value for name, value in vars(plan).items() if name not in ("api_key", "levels")}
    return settings | {
        "url": re.sub(r"//[^/]*@", "//", plan.url),
        "api": plan.api.value,
        "prompt_file": plan.prompt_file and str(plan.prompt_file),
        "images": list(map(str, plan.images)),
        "input_tokens": None if plan.prompt_file else [plan.input_tokens[0], plan.input_tokens[-1]],
        "output_tokens": [plan.output_tokens[0], plan.output_tokens[-1]] if plan.api.generates else None,
        "release": RELEASE,
    }


def _write(outputs: Outputs, settings: dict[str, Any], summaries: list[Summary], failed: list[str]) -> None:
    report.print_table(summaries, Console(stderr=_STANDARD_OUTPUT in outputs))
    figures = {"settings": settings, "levels": list(map(dataclasses.asdict, summaries))}
    texts = (
        json.dumps(figures, indent=2) + "\n",
        report.render_page(settings, summaries),
        "".join(f"{each}\n" for each in failed),
    )
    for file, text in zip(outputs, texts, strict=True):
        if file == _STANDARD_OUTPUT:
            sys.stdout.write(text)
        elif file:
            file.write_text(text, "utf-8", "replace")
