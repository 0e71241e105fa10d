"""ModernBERT: a decoder's layers, with attention in both directions. Most of them see only a window."""

from collections.abc import Iterable
from typing import Any

from djl_python.engine.models import parts
from djl_python.engine.models.config import FULL, SLIDING, Config, Family
from djl_python.engine.models.description import Branch, Decoder, Layer, Norm
from djl_python.engine.models.rotary import read_rope, rope_options_for


def describe(config: Config) -> Decoder:
    types = config.layer_types(lambda index: SLIDING if index % config.size("global_attn_every_n_layers") else FULL)
    thetas = {FULL: config["global_rope_theta"], SLIDING: config["local_rope_theta"]}
    ropes = {kind: read_rope(config, rope_options_for(config, kind, theta)) for kind, theta in thetas.items()}
    reach = config.size("local_attention") // 2 + 1

    def norm(module: str) -> Norm:
        return parts.layer_norm(config, module, config["norm_bias"])

    def layer(index: int, at: str) -> Iterable[Layer]:
        shape: dict[str, Any] = {
            "rope": ropes[types[index]],
            "window": reach if types[index] == SLIDING else None,
            "is_causal": False,
        }
        mixer = parts.attention(config, f"{at}attn", has_bias=config["attention_bias"], fused="Wqkv", out="Wo", **shape)
        yield Branch(norm(f"{at}attn_norm") if index else None, (mixer,))
        mlp = parts.mlp(config, f"{at}mlp", up=("Wi",), down="Wo", has_bias=config["mlp_bias"])
        yield Branch(norm(f"{at}mlp_norm"), (mlp,))

    first, last = norm("embeddings.norm"), norm("final_norm")
    return parts.decoder(config, layer, last, first=[first], embedding="embeddings.tok_embeddings")


FAMILIES = {
    "modernbert": Family(
        describe,
        {"max_position_embeddings": 8192, "hidden_act": "gelu", "layer_norm_epsilon": 1e-5, "local_attention": 128}
        | {"global_attn_every_n_layers": 3, "global_rope_theta": 160_000.0, "local_rope_theta": 10_000.0}
        | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias"), False),
        aliases={"hidden_activation": "hidden_act", "norm_eps": "layer_norm_epsilon"},
        fixed={"rope_scaling": None, "classifier_activation": "gelu"},
        harmless="""classifier_bias classifier_pooling decoder_bias deterministic_flash_attn initializer_cutoff_factor
            layer_norm_eps position_embedding_type reference_compile repad_logits_with_grad sparse_prediction
            sparse_pred_ignore_index""",
    )
}
