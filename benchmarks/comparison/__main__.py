"""Rollserve through HTTP against OpenVINO GenAI and llama.cpp in process, on the same weights.

    .venv/bin/python -m benchmarks.comparison

The first run installs the peers, which needs a C++ compiler. Run it on an idle machine.
"""

import argparse
import json
from pathlib import Path

from benchmarks.comparison import client, report
from benchmarks.comparison.limit import Machine
from benchmarks.comparison.models import RANDOM, find_checkpoint
from benchmarks.comparison.peers import Peers
from benchmarks.comparison.workloads import NO_GUESSES, WORKLOADS
from protocol.system.resources import cache_root
from tests.support import SMOL, Server


def read_arguments():
    parser = argparse.ArgumentParser("benchmarks.comparison", description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=SMOL, help=f"a Llama model on the Hub, or {RANDOM}")
    parser.add_argument("--bits", type=int, nargs="+", choices=(16, 8), default=[16, 8])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, default=cache_root() / "peers", help="where they are installed")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    return parser.parse_args()


def main():
    arguments = read_arguments()
    checkpoint = find_checkpoint(arguments.model, arguments.peers)
    peers = Peers(arguments.peers, arguments.model, checkpoint)
    results = {(bits, name): [] for bits in arguments.bits for name in arguments.workloads}
    for _ in range(arguments.rounds):
        for (bits, name), rounds in results.items():
            machine = Machine.measure()
            with Server(checkpoint, settings=NO_GUESSES | ({"option.quantize": "int8"} if bits == 8 else {})) as server:
                rates = {"ours": client.rate(server, WORKLOADS[name])}
            rounds.append(rates | peers.rates(bits, name) | {"limit": machine.rate(checkpoint, bits, WORKLOADS[name])})
            speeds = f"{2 * machine.products / 1e9:.0f} GFLOP/s, {machine.bytes / 1e9:.1f} GB/s"
            print(bits, name, json.dumps({key: round(rate, 2) for key, rate in rounds[-1].items()}), speeds, flush=True)
    rows = [report.Row.summarize(*key, rounds) for key, rounds in results.items()]
    print(f"\n{report.table(rows)}")
    if arguments.chart:
        arguments.chart.write_text(report.chart(rows))


main()
