"""What `option.quantize` and `option.bfloat16_products` make of each matrix of floats."""

import re
from itertools import groupby

from djl_python.engine.kernels.grouped.scheme import Scheme
from djl_python.engine.kernels.host import HAS_BFLOAT16_DOT
from djl_python.engine.models.description import Attention, Decoder, Layer, Mlp, find_all
from djl_python.engine.weights.formats import Form
from djl_python.engine.weights.formats.plain import PAIRS
from djl_python.engine.weights.gguf.blocks import Q4_K, Q6_K
from djl_python.engine.weights.linear import Linear, Module
from djl_python.engine.weights.plans import Recipe
from protocol.config.settings import Options

# From the usual matrices to the most sensitive one. The second list is for rows that are not whole spans of 256.
_SCHEMES = Q4_K, Q4_K._replace(bits=5), Q6_K
_SHORT_SCHEMES = Scheme(5, 16), Scheme(6, 32), Scheme(8, 128)


def name_recipe(options: Options) -> str:
    """Each has its own place in the cache."""
    if options.rounded_bits:
        return f"int{options.rounded_bits}"
    return PAIRS if options.bfloat16_products and HAS_BFLOAT16_DOT else "exact"


def choose_recipe(model: Decoder | tuple[Layer, ...], options: Options) -> Recipe:
    if (name := name_recipe(options)) == "int4":
        return _mixed_int4(model)
    return lambda *_: None if name == "exact" else name


def _mixed_int4(model: Decoder | tuple[Layer, ...]) -> Recipe:
    """The bytes of llama.cpp's Q4_K_M, spread more evenly.

    That gives two more bits to the values and the down projections of half the layers. A bit cuts the squared error
    to a quarter, so one more bit in nearly all layers is worth more.
    """
    values = [mixer.qkv.modules[-1].name for mixer in find_all(Attention, model) if not mixer.kv_source]
    names = sorted(dict.fromkeys([*values, *(mlp.down.modules[0].name for mlp in find_all(Mlp, model))]), key=_role)
    favoured = {name for _, same in groupby(names, _role) for name in _affordable(list(same))}

    def recipe(linear: Linear, module: Module) -> Form:
        rank = 2 if isinstance(model, Decoder) and linear is model.head else int(module.name in favoured)
        return (_SHORT_SCHEMES if linear.inputs % Q4_K.span else _SCHEMES)[rank]

    return recipe


def _role(name: str) -> str:
    return re.sub(r"\d+\.", "", name, count=1)


def _affordable(layers: list[str]) -> list[str]:
    """Twice as many as Q4_K_M favours, which are both outer eighths and a third of the rest."""
    count = len(layers)
    middle = 7 * count // 8 - count // 8
    excess = max(0, count - 2 * (count - middle + middle // 3))
    return layers[: count // 2] + layers[count // 2 + excess :]
