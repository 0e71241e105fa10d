"""What `option.quantize` makes of each matrix of floats."""

from djl_python.engine.kernels.grouped.scheme import Scheme
from djl_python.engine.models.description import Attention, Decoder, Mlp, find_all
from djl_python.engine.weights.formats import Form
from djl_python.engine.weights.gguf.blocks import Q4_K, Q6_K
from djl_python.engine.weights.linear import Linear, Module
from djl_python.engine.weights.plans import Recipe

# From the usual matrices to the most sensitive one. The second list is for rows that are not whole spans of 256.
_SCHEMES = Q4_K, Q4_K._replace(bits=5), Q6_K
_SHORT_SCHEMES = Scheme(5, 16), Scheme(6, 32), Scheme(8, 128)


def choose_recipe(model: Decoder, bits: int | None) -> Recipe:
    if bits == 4:
        return _mixed_int4(model)
    return lambda *_: "int8" if bits else None


def _mixed_int4(model: Decoder) -> Recipe:
    """The bytes of llama.cpp's Q4_K_M, spread more evenly.

    That gives two more bits to the values and the down projections of half the layers. A bit cuts the squared error
    to a quarter, so one more bit in nearly all layers is worth more.
    """
    mixers = [mixer.qkv.modules[-1].name for mixer in find_all(Attention, model) if not mixer.kv_source]
    mlps = [mlp.down.modules[0].name for mlp in find_all(Mlp, model)]
    favoured = {name for names in (mixers, mlps) for name in names if _is_favoured(name, model)}

    def recipe(linear: Linear, module: Module) -> Form:
        rank = 2 if linear is model.head else int(module.name in favoured)
        return (_SHORT_SCHEMES if linear.inputs % Q4_K.span else _SCHEMES)[rank]

    return recipe


def _is_favoured(name: str, model: Decoder) -> bool:
    return True
