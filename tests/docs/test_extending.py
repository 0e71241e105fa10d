"""The examples in `docs/extending.md` work, and the source files that the docs name exist."""

import re
import sys

from protocol.chat.formats import calls
from protocol.chat.template.probe import traits_of
from protocol.wire.model_info import ChatTemplate, ModelInfo
from tests.support import ROOT, Server

ROW, DIALECT = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)


def test_the_row_adds_a_tool_format(monkeypatch):
    ((name, form),) = eval(f"{{{ROW}}}", vars(calls)).items()
    monkeypatch.setitem(calls.TOOL_FORMATS, name, form)
    source = (
        "{{ tools }}{% for each in messages %}{{ each.content }}{% for call in each.tool_calls %}"
        "<call>{{ call.function.name }}: {{ call.function.arguments | tojson }}</call>{% endfor %}{% endfor %}"
    )
    assert (
        traits_of(ModelInfo(max_model_len=9, vocab_size=9, chat_template=ChatTemplate(source=source))).tool_format
        == name
    )


def test_the_dialect_says_what_openais_does(smol, root_folder):
    register = "from frontend.api import app; import __main__; app._INFERENCE += (__main__,); import frontend.__main__"
    question = "What is the capital of France?"
    chat = {"messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 0}
    expected = smol.http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
    with Server(command=(sys.executable, "-c", DIALECT + register, "serve", "--port", "0"), cwd=root_folder) as server:
        assert server.http.post("/ask", json={"question": question, "length": 8}).json() == {"answer": expected}
        assert server.http.post("/ask", json={}).json()["error"]["param"] == "question"
        assert "/ask" in server.http.get("/openapi.json").json()["paths"]


def test_every_source_file_that_a_page_names_exists():
    folders = "frontend", "protocol", "djl_python", "tests", "benchmarks", "examples"
    files = [str(path) for folder in folders for path in (ROOT / folder).rglob("*.py")]
    pages = "".join(page.read_text() for page in (ROOT / "CONTRIBUTING.md", *(ROOT / "docs").glob("*.md")))
    named = set(re.findall(r"\b(?:frontend|protocol|djl_python|tests|engine|serving|runners)/[\w/]+\.py", pages))
    assert len(named) > 20
    assert {name for name in named if not any(file.endswith(f"/{name}") for file in files)} == set()
