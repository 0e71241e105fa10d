"""Our encoders through HTTP against sentence-transformers in process: agreement, then throughput.

    .venv/bin/pip install sentence-transformers
    .venv/bin/python -m benchmarks.encoders

Run it on an idle machine.
"""

import asyncio
import json
import random
import re
import statistics
import time

import numpy as np
import uvloop
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.support import MINILM, RERANKER, ROOT, Server

ROUNDS, CLIENTS, SENTENCES = 5, 32, 2000
WORDS = re.findall(r"[A-Za-z]+", (ROOT / "LICENSE").read_text())


def make_sentences(chance, count):
    """Runs of 3 to 40 words of real text."""
    starts = chance.choices(range(len(WORDS) - 40), k=count)
    return [" ".join(WORDS[start : start + chance.randint(3, 40)]) for start in starts]


async def embed_each(port, sentences):
    """One request for each sentence, and its reply parsed."""
    vectors, work = {}, iter(enumerate(sentences))

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, sentence in work:
            body = json.dumps({"inputs": sentence})
            writer.write(f"POST /embed HTTP/1.1\r\nHost: bench\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
            length = int(re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1])
            (vectors[index],) = json.loads(await reader.readexactly(length))
        writer.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return [vectors[index] for index in range(len(sentences))]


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

    with Server(MINILM) as server:
        rates, cosines = [], []
        peer.encode(make_sentences(chance, 200))
        for _ in range(ROUNDS):
            sentences = make_sentences(chance, SENTENCES)
            (ours, our_time), (theirs, their_time) = (
                timed(uvloop.run, embed_each(server.port, sentences)),
                timed(peer.encode, sentences),
            )
            rates.append((SENTENCES / our_time, SENTENCES / their_time, their_time / our_time))
            cosines.append((np.array(ours) * theirs).sum(1).min())
    ours, theirs, ratio = map(statistics.median, zip(*rates, strict=True))
    print(f"Lowest cosine: {min(cosines):.7f}\nSentences per second: {ours:.0f}, peer {theirs:.0f}, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
