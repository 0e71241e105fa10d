"""Our encoders through HTTP against sentence-transformers and ONNX Runtime in process: agreement, then throughput.

    .venv/bin/pip install sentence-transformers onnxruntime
    .venv/bin/python -m benchmarks.encoders

Run it on an idle machine.
"""

import asyncio
import json
import random
import re
import statistics
import time
from functools import partial

import numpy as np
import onnxruntime
import uvloop
from huggingface_hub import hf_hub_download
from pydantic_core import from_json
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import MINILM, RERANKER, ROOT, Server

ROUNDS, SENTENCES, BATCH = 3, 2000, 32
ONNX_INT8 = "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"
WORDS = re.findall(r"[A-Za-z]+", (ROOT / "LICENSE").read_text())


def make_sentences(chance, count):
    """Runs of 3 to 40 words of real text."""
    starts = chance.choices(range(len(WORDS) - 40), k=count)
    return [" ".join(WORDS[start : start + chance.randint(3, 40)]) for start in starts]


async def embed(port, sentences, clients, size):
    """So many sentences in each request, and every reply parsed."""
    vectors, work = {}, iter(range(0, len(sentences), size))

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for start in work:
            body = json.dumps({"inputs": sentences[start : start + size]})
            writer.write(f"POST /embed HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            length = int(re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1])
            vectors[start] = from_json(await reader.readexactly(length))
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return [vector for start in sorted(vectors) for vector in vectors[start]]


def embed_in_onnx(session, tokenizer, sentences):
    """As sentence-transformers does it: sorted by length, so that batches have little padding."""
    order, vectors = np.argsort(list(map(len, sentences))), np.empty((len(sentences), 384), np.float32)
    for start in range(0, len(order), BATCH):
        inputs = tokenizer([sentences[at] for at in order[start : start + BATCH]], padding=True, return_tensors="np")
        sums = (session.run(None, dict(inputs))[0] * inputs["attention_mask"][..., None].astype(np.float32)).sum(1)
        vectors[order[start : start + BATCH]] = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    return vectors


def timed(function, *arguments):
    time.sleep(0.5)  # for the other side's threads to stop spinning
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def main():
    chance, peer, reranker = (
        random.Random(0),
        SentenceTransformer(MINILM, device="cpu"),
        CrossEncoder(RERANKER, device="cpu"),
    )
    with Server(RERANKER) as server:
        agreements = []
        for query in make_sentences(chance, 20):
            texts = list(dict.fromkeys(make_sentences(chance, 32)))
            ours = server.http.post("/rerank", json={"query": query, "texts": texts}).json()
            agreements.append(
                [each["index"] for each in ours] == [each["corpus_id"] for each in reranker.rank(query, texts)]
            )
        print(f"Rankings of 32 texts that are the same: {sum(agreements)} of {len(agreements)}")

    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX_INT8))
    with Server(MINILM) as exact, Server(MINILM, settings={"option.quantize": "int8"}) as rounded:
        ways = {
            "sentence-transformers": peer.encode,
            "ONNX Runtime, int8": partial(embed_in_onnx, session, peer.tokenizer),
            "ours, one in a request": lambda texts: uvloop.run(embed(exact.port, texts, BATCH, 1)),
            "ours, int8, one in a request": lambda texts: uvloop.run(embed(rounded.port, texts, BATCH, 1)),
            f"ours, int8, {BATCH} in a request": lambda texts: uvloop.run(embed(rounded.port, texts, 4, BATCH)),
        }
        rounds = [
            [timed(way, sentences) for way in ways.values()]
            for sentences in (make_sentences(chance, count) for count in (200, *[SENTENCES] * ROUNDS))
        ][1:]
    for index, name in enumerate(ways):
        cosine = min((np.array(each[index][0]) * each[0][0]).sum(1).min() for each in rounds)
        rate = statistics.median(SENTENCES / each[index][1] for each in rounds)
        ratios = (sorted(each[other][1] / each[index][1] for each in rounds) for other in (0, 1))
        shown = " and ".join(f"{statistics.median(each):.2f} ({each[0]:.2f} to {each[-1]:.2f})" for each in ratios)
        print(f"{name}: {rate:.0f} sentences a second, {shown} times the peers; lowest cosine {cosine:.7f}")


if __name__ == "__main__":
    main()
