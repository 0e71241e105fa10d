"""The layers of a SigLIP or a CLIP vision tower. They are alike but for their activation."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.host import HAS_VECTOR_UNIT
from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Branch, Layer
from djl_python.engine.weights.tensors import Weight
from protocol.config.settings import Options

_TYPES = "siglip_vision_model", "clip_vision_model", "idefics3_vision", "idefics3", "smolvlm_vision"
_LAYERS = re.compile(r"(model\.)?(vision_(model|tower)\.)+encoder\.(?=layers\.)")
_NO_FAMILY = Family(lambda _: NotImplemented, {})


def describe_tower(stored: Mapping[str, Any], count: int) -> tuple[Layer, ...]:
    """Its first `count` layers. `stored` is the whole `vision_config`, defaults included. Raises Unsupported."""
    if not HAS_VECTOR_UNIT or stored.get("model_type") not in _TYPES:
        raise Unsupported(f"the kernels do not cover a {stored.get('model_type')} tower on this CPU")
    config = Config({**stored, "layer_norm_epsilon": stored["layer_norm_eps"]}, _NO_FAMILY, Options())

    def layer(at: str) -> Iterator[Layer]:
        mixer = parts.attention(config, f"{at}self_attn", has_bias=True, out="out_proj", is_causal=False)
        yield Branch(parts.layer_norm(config, f"{at}layer_norm1"), (mixer,))
        mlp = parts.mlp(config, f"{at}mlp", up=("fc1",), down="fc2", is_gated=False, has_bias=True)
        yield Branch(parts.layer_norm(config, f"{at}layer_norm2"), (mlp,))

    return tuple(each for index in config.layers[:count] for each in layer(f"layers.{index}."))


def find_layers(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    return {name[prefix.end() :]: each for name, each in tensors.items() if (prefix := _LAYERS.match(name))}
