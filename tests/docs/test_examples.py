"""The programs in docs/examples.md, run as they stand against real servers."""

import json
import re
import subprocess
import sys
from typing import NamedTuple

import pytest

from tests.support import MINILM, RERANKER, ROOT, SMOL_135M, Server

ADDRESS = "http://127.0.0.1:8080"
SCORE = r"\d\.\d\d"


class WorkedExample(NamedTuple):
    command: str
    program: str
    output: str

    def run(self, server):
        """What the program prints."""
        assert ADDRESS in self.program
        program = self.program.replace(ADDRESS, server.url)
        result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout


def read_examples():
    """By heading. Each section has three code blocks: the server's command, the program and its output."""
    sections = (ROOT / "docs/examples.md").read_text().split("\n## ")[1:]
    return {
        section.partition("\n")[0]: WorkedExample(*re.findall(r"(?ms)^```\w+\n(.*?)^```$", section))
        for section in sections
    }


EXAMPLES = read_examples()
TOOL_LOOP = "A tool loop"
STRUCTURED_OUTPUT = "Structured output"
RETRIEVAL = "Retrieval with an embedder and a reranker"


def test_each_example_is_tested_here_with_the_models_that_its_command_names():
    assert {heading: example.command.split() for heading, example in EXAMPLES.items()} == {
        TOOL_LOOP: ["rollserve", "serve", SMOL_135M],
        STRUCTURED_OUTPUT: ["rollserve", "serve", SMOL_135M],
        RETRIEVAL: ["rollserve", "serve", MINILM, RERANKER],
    }


def test_the_tool_loop_calls_the_tool_and_then_answers(smol):
    example = EXAMPLES[TOOL_LOOP]
    for output in (example.output, example.run(smol)):  # the wording of the answer depends on the chat model
        call, result, answer = output.split("\n", 2)
        assert json.loads(call.removeprefix("Call: get_weather ")) == {"city": "Oslo"}
        assert result == "Result: 4 degrees and raining"
        assert re.match(r"Answer: \s*\S", answer) and answer != "Answer: None\n"


def test_structured_output_matches_the_schema(smol):
    example = EXAMPLES[STRUCTURED_OUTPUT]
    for output in (example.output, example.run(smol)):
        text, parsed = output.splitlines()
        order = json.loads(text)
        assert list(order) == ["drink", "size", "quantity"]
        assert parsed == "Order(drink={drink!r}, size={size!r}, quantity={quantity:d})".format(**order)


def test_retrieval_prints_what_the_page_shows():
    example = EXAMPLES[RETRIEVAL]
    with Server(MINILM, RERANKER) as server:
        output = example.run(server)
    assert re.sub(SCORE, "", output) == re.sub(SCORE, "", example.output)
    printed, shown = ([float(score) for score in re.findall(SCORE, text)] for text in (output, example.output))
    assert printed == pytest.approx(shown, abs=0.011)  # another CPU may round the last digit the other way
