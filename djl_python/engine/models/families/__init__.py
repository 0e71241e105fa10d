"""The decoders that our kernels cover. Each file has a table `FAMILIES`, by `model_type`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.host import HAS_VECTOR_UNIT
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder
from djl_python.engine.models.encoder_decoders import ENCODER_DECODERS
from djl_python.engine.models.families import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt,
    gpt_oss,
    granite,
    lfm,
    llama,
    mistral,
    nemotron,
    olmo,
    phi,
    qwen,
    qwen_hybrid,
)
from djl_python.engine.models.vision_language import decoder_config
from djl_python.engine.weights.checkpoint import GGUF_KEY
from djl_python.engine.weights.quantization_config import Quantization, read_quantization
from protocol.config.settings import Options
from protocol.errors import shorten

FAMILIES: dict[str, Family] = {
    kind: family
    for file in (
        *(deepseek, gemma, gemma4, glm, gpt, gpt_oss, granite, lfm),
        *(llama, mistral, nemotron, olmo, phi, qwen, qwen_hybrid),
    )
    for kind, family in file.FAMILIES.items()
}


class Described(NamedTuple):
    decoder: Decoder
    family: Family
    unheeded: list[str]  # options that a lenient family does not know
    quantization: Quantization | None
    mtp_head: Decoder | None  # if it is asked for, and the family has one


def describe(whole: dict[str, Any], options: Options, families: Mapping[str, Family] | None = None) -> Described:
    """From a `config.json` alone. Raises Unsupported with the reason."""
    if not HAS_VECTOR_UNIT:
        raise Unsupported("this CPU has neither AVX2 nor NEON")
    quantization = read_quantization(whole)
    families = families or (ENCODER_DECODERS if whole.get("is_encoder_decoder") else FAMILIES)
    try:
        stored = decoder_config(whole)
        if not (family := families.get(kind := stored.get("model_type", ""))):
            raise Unsupported(f"the kernels do not cover the model type {kind!r}")
        if options.trust_remote_code and {"AutoModelForCausalLM", "AutoModelForSeq2SeqLM"} & set(
            stored.get("auto_map", ())
        ):
            raise Unsupported("the kernels do not cover a model's own code")
        decoder = family.describe(config := Config(stored, family, options))
        mtp_head = family.mtp_head(config, decoder) if family.mtp_head and options.drafts_by_mtp else None
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, MemoryError) as error:
        raise Unsupported(f"the kernels cannot read this config.json ({shorten(repr(error), 200)})") from None
    unknown = [] if GGUF_KEY in whole else config.unknown  # we wrote that one, with the keys of all families
    if unknown and not (family.is_lenient and "per_layer_config" not in unknown):
        raise Unsupported(f"the kernels do not know {shorten(', '.join(unknown), 200)} in config.json")
    return Described(decoder, family, unknown, quantization, mtp_head)
