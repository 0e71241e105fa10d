"""How far rounded weights move a model's predictions, over its whole vocabulary.

    .venv/bin/python -m benchmarks.quantization [MODEL [TEXT_FILE]] [--gguf FILE ...]

It compares int8, int4 and each GGUF file with the model as it is stored. It also compares each file with its own
weights in float32, which shows what rounding the inputs costs. By default the text is from the Python language
reference, which comes with Python.
"""

import argparse
import tempfile
from pathlib import Path

from tests.djl_python.engine.divergence import compare, reference_prose
from tests.gguf_files import widen_file
from tests.support import SMOL, model_folder

FORMS = {
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "kv-int8": {"kv_cache_dtype": "int8"},
    "int8+kv-int8": {"quantize": "int8", "kv_cache_dtype": "int8"},
    "bfloat16-products": {"bfloat16_products": True},
}


def show(name, found):
    change = found.perplexities[1] / found.perplexities[0] - 1
    same = f"same best token {found.agreement:.1%}, perplexity {change:+.2%}"
    print(f"{name}: {found.packed_bytes / 1e6:.1f} MB, mean KL divergence {found.divergence:.4f}, {same}", flush=True)


def main():
    parser = argparse.ArgumentParser("benchmarks.quantization", description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="files of the same model")
    parser.add_argument("--forms", nargs="*", choices=FORMS, default=["int8", "int4"])
    parser.add_argument("--passages", type=int, default=24)
    parser.add_argument("--length", type=int, default=512, help="of a passage, in tokens")
    arguments = parser.parse_args()
    sample = (
        arguments.text.read_text("utf-8-sig") if arguments.text else reference_prose(),
        arguments.passages,
        arguments.length,
    )
    folder, files = (
        model_folder(arguments.model),
        {path.name: model_folder(str(path.absolute())) for path in arguments.gguf},
    )
    others = {name: (folder, FORMS[name]) for name in arguments.forms} | {name: (files[name], {}) for name in files}
    for name, found in zip(others, compare(folder, others.values(), *sample), strict=True):
        show(name, found)
    for path in arguments.gguf:
        with tempfile.TemporaryDirectory() as scratch:
            widened = model_folder(str(widen_file(path, Path(scratch, "F32.gguf"))))
            show(f"{path.name} against its own weights", *compare(widened, [(files[path.name], {})], *sample))


if __name__ == "__main__":
    main()
