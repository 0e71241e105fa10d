"""Rollserve through HTTP against OpenVINO GenAI and llama.cpp in process, on the same weights.

    .venv/bin/python -m benchmarks.comparison

At 4 bits Rollserve serves the very files that llama.cpp runs. The first run installs the peers, which needs a C++
compiler. Run it on an idle machine.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from benchmarks.comparison import client, report
from benchmarks.comparison.limit import Machine
from benchmarks.comparison.models import RANDOM, RANDOM_7B, find_checkpoint
from benchmarks.comparison.peers import GGUF_TYPES, USUAL_FOLDER, Peers, list_peers
from benchmarks.comparison.workloads import NO_GUESSES, WORKLOADS
from tests.support import SMOL, Server

CONTENDS = 0.8  # a peer that falls below this share of the fastest one is left out of later rounds


def read_arguments():
    parser = argparse.ArgumentParser("benchmarks.comparison", description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=SMOL, help=f"a SmolLM or Granite model on the Hub, {RANDOM} or {RANDOM_7B}")
    parser.add_argument("--bits", type=int, nargs="+", choices=GGUF_TYPES, default=[16, 8])
    parser.add_argument("--files", nargs="+", choices=GGUF_TYPES[4], default=GGUF_TYPES[4], help="for 4 bits")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS][:-1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-openvino", action="store_true", help="it is very slow with experts")
    parser.add_argument("--int8-kv", action="store_true", help="add rows with option.kv_cache_dtype=int8")
    parser.add_argument("--peers", type=Path, default=USUAL_FOLDER, help="where they are installed")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    return parser.parse_args()


def list_ours(arguments, peers, bits):
    """What Rollserve serves, and with which settings, by the name of its rows."""
    if bits == 4:
        ours = {kind: (peers.gguf(kind), NO_GUESSES) for kind in arguments.files}
    else:
        settings = NO_GUESSES | ({"option.quantize": "int8"} if bits == 8 else {})
        ours = {f"{bits}-bit": (find_checkpoint(arguments.model, arguments.peers), settings)}
    with_int8 = {
        f"{name}, int8 KV": (model, own | {"option.kv_cache_dtype": "int8"}) for name, (model, own) in ours.items()
    }
    return ours | (with_int8 if arguments.int8_kv else {})


def measure_ours(model, settings, bits, workload):
    machine = Machine.measure()
    with Server(model, settings=settings) as server:
        rates = {"ours": client.rate(server, workload), "limit": machine.rate(model, bits, workload)}
    return rates, f"{2 * machine.products / 1e9:.0f} GFLOP/s, {machine.bytes / 1e9:.1f} GB/s"


def main():
    arguments, results = read_arguments(), defaultdict(list)
    peers, fastest = Peers(arguments.peers, arguments.model), {}
    for bits, name in [(bits, name) for bits in arguments.bits for name in arguments.workloads] * arguments.rounds:
        ours = {
            key: measure_ours(*each, bits, WORKLOADS[name]) for key, each in list_ours(arguments, peers, bits).items()
        }
        listed = list_peers(arguments.files if bits == 4 else GGUF_TYPES[bits], name)[arguments.without_openvino :]
        theirs = {peer: peers.rate(peer, bits, name) for peer in fastest.get((bits, name), listed)}
        fastest[bits, name] = [peer for peer in theirs if theirs[peer] > CONTENDS * max(theirs.values())]
        for weights, (rates, speeds) in ours.items():
            results[weights, name].append(rates := rates | theirs)
            print(weights, name, json.dumps({key: round(rate, 2) for key, rate in rates.items()}), speeds, flush=True)
    order = list(dict.fromkeys(weights for weights, _ in results))
    rows = [report.Row.summarize(*key, results[key]) for key in sorted(results, key=lambda key: order.index(key[0]))]
    print(f"\n{report.table(rows)}")
    if arguments.chart:
        arguments.chart.write_text(report.chart(rows))


main()
