"""How far `option.quantize=int8` moves a model's predictions, over its whole vocabulary.

    .venv/bin/python -m benchmarks.quantization [MODEL [TEXT_FILE]]

By default the text is from the Python language reference, which comes with Python.
"""

import sys
from pathlib import Path

from tests.djl_python.engine.divergence import compare_with_int8, reference_prose
from tests.support import SMOL, model_folder

PASSAGES, LENGTH = 24, 512


def main(model=SMOL, file=None):
    text = Path(file).read_text("utf-8-sig") if file else reference_prose()
    found = compare_with_int8(model_folder(model), text, PASSAGES, LENGTH)
    print(f"{found.tokens} tokens: mean KL divergence {found.divergence:.4f}, same best token {found.agreement:.1%}")
    change = found.perplexities[1] / found.perplexities[0] - 1
    print("Perplexity: {:.3f} as stored, {:.3f} with int8 ({:+.2%})".format(*found.perplexities, change))


if __name__ == "__main__":
    main(*sys.argv[1:])
