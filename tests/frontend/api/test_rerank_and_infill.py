"""Cohere's and Jina's reranking, and filling in the middle."""

import re

import cohere
import pytest
import tokenizers

from protocol.chat.infill import Infill, encode_infill
from protocol.tokenizer.tokenizer import Tokenizer
from tests.chat_formats import real_tokenizer
from tests.scripted import KEY, say
from tests.support import RERANKER, sse_events

QUERY = "How many people live in Berlin?"
TEXTS = ["A cat sat on the mat.", "Berlin has 3.6 million inhabitants.", "Berlin is a city."]


def test_both_versions_give_teis_scores(scripted):
    expected = [
        (each["index"], each["score"])
        for each in scripted.http.post("/rerank", json={"query": QUERY, "texts": TEXTS}).json()
    ]
    asked = {"model": RERANKER, "query": QUERY, "top_n": 2}
    first = cohere.Client(KEY, base_url=scripted.url).rerank(**asked, documents=[{"text": each} for each in TEXTS])
    second = cohere.ClientV2(KEY, base_url=scripted.url).rerank(**asked, documents=TEXTS)
    for reply in (first, second):
        assert [(each.index, each.relevance_score) for each in reply.results] == expected[:2]
    assert first.results[0].document.text == TEXTS[1]


def test_every_candidate_gets_a_score_on_the_shared_path(scripted):
    def rerank(**fields):
        return scripted.http.post("/rerank", json={"query": QUERY} | fields)

    reply = rerank(documents=[*TEXTS * 20, ""], return_documents=False).json()
    assert sorted(each["index"] for each in reply["results"]) == list(range(61))
    assert (reply["model"], reply["results"][0].keys()) == (RERANKER, {"index", "relevance_score"})
    cut, short = (
        rerank(documents=["Berlin has many cats"], max_tokens_per_doc=2),
        rerank(documents=[{"a": "Berlin has"}], rank_fields=["a"]),
    )
    assert cut.json()["results"][0]["relevance_score"] == short.json()["results"][0]["relevance_score"]
    assert rerank(documents=[]).json()["results"] == []
    assert rerank(documents=[{"title": "a"}]).json()["message"].startswith("documents.0: ")


def test_three_routes_fill_in_and_stop_at_the_padding(scripted, smol):
    prefix = say("a + b\nc<|fim_pad|>more")
    completion = scripted.openai.completions.create(model="scripted", prompt=prefix, suffix="\n")
    generated = scripted.ollama.generate("scripted", prefix, suffix="\n")
    body = {"input_prefix": prefix, "input_suffix": "\n", "samplers": ["top_k"], "n_indent": 4, "seed": -1}
    filled = scripted.http.post("/infill", json=body).json()
    assert completion.choices[0].text == generated.response == filled["content"] == "a + b\nc"
    plain = scripted.openai.completions.create(model="scripted", prompt=prefix).usage.prompt_tokens
    assert completion.usage.prompt_tokens == generated.prompt_eval_count == filled["tokens_evaluated"] == plain + 4

    events = sse_events(scripted.http.post("/infill", json=body | {"stream": True, "t_max_predict_ms": 1e-6}).text)
    assert ("".join(each["content"] for each in events), events[-1]["stop"]) == ("a + b\n", True)
    extra = {"input_extra": [{"filename": "a.py", "text": "pass\n" * 99}]}
    assert scripted.http.post("/infill", json=extra | {"n_predict": 0}).json()["content"] == ""
    assert scripted.http.post("/infill", json=extra | body).json()["tokens_cached"] > 150
    refusal = smol.http.post("/v1/completions", json={"prompt": "a", "suffix": "b"})
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "suffix")


@pytest.mark.parametrize(
    "expected",
    [
        "<|repo_name|>project\n<|file_sep|>a.py\nA<|file_sep|>current\n<|fim_prefix|>P<|fim_suffix|>S<|fim_middle|>M",
        "A\n\n<｜fim▁begin｜>P<｜fim▁hole｜>S<｜fim▁end｜>M",
        "A\n\n[SUFFIX]S[PREFIX]PM",
    ],
)
def test_each_family_has_its_own_prompt(expected):
    markers = re.findall(r"<.*?>|\[.*?\]", expected)
    backend = tokenizers.Tokenizer.from_buffer(real_tokenizer(False).definition)
    backend.add_tokens(markers)
    tokenizer = Tokenizer(backend.to_str().encode())
    assert encode_infill("suffix", Infill("P", "S", "M", [("a.py", "A")]), tokenizer)[0] == tokenizer.encode(expected)
    if markers[-1].startswith("<"):  # in a file, a marker's letters are text
        assert encode_infill("suffix", Infill(markers[-1], ""), tokenizer)[0].count(tokenizer.id_of(markers[-1])) == 1
