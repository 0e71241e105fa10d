"""Arguments that several benchmarks share: a model, and its options as in `quantize=int8`."""

import argparse

from djl_python.engine.weights.checkpoint import Checkpoint
from protocol.config.settings import Options
from tests.support import model_folder


def model_parser(name, description):
    parser = argparse.ArgumentParser(name, description=description.partition("\n")[0])
    parser.add_argument("model", help="a Hub id, a folder or a GGUF file")
    parser.add_argument("options", nargs="*", type=lambda pair: pair.split("=", 1), help="such as quantize=int8")
    return parser


def for_engine(arguments, **more):
    return Checkpoint(model_folder(arguments.model)), Options.parse(more | dict(arguments.options))


def for_server(arguments, **more):
    return {f"option.{key}": value for key, value in (more | dict(arguments.options)).items()}
