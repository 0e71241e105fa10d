"""What one option does to the speed of some workloads. Two servers take turns.

    .venv/bin/python -m benchmarks.options MODEL [OPTION=VALUE ...] --change bfloat16_products=true

Run it on an idle machine.
"""

from benchmarks.comparison import client
from benchmarks.comparison.report import print_ratio
from benchmarks.comparison.workloads import NO_GUESSES, WORKLOADS
from benchmarks.settings import for_server, model_parser
from tests.support import Server

ROUNDS = 3


def main():
    parser = model_parser("benchmarks.options", __doc__)
    parser.add_argument("--change", required=True, type=lambda pair: pair.split("=", 1))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["team", "long"])
    arguments = parser.parse_args()
    usual, (key, value) = for_server(arguments) | NO_GUESSES, arguments.change
    with (
        Server(arguments.model, settings=usual | {f"option.{key}": value}) as changed,
        Server(arguments.model, settings=usual) as plain,
    ):
        for name in arguments.workloads:
            print_ratio(
                name, [[client.rate(each, WORKLOADS[name]) for each in (changed, plain)] for _ in range(ROUNDS)]
            )


if __name__ == "__main__":
    main()
