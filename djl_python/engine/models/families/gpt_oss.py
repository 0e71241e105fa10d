"""gpt-oss: attention sinks, short windows, and experts with biases and a clamped activation."""

from collections.abc import Iterable
from dataclasses import replace

from djl_python.engine.kernels.activations import CLAMPED_SILU, Activation
from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder, Experts, Layer
from djl_python.engine.models.rotary import read_rope
from djl_python.engine.weights.checkpoint import GGUF_KEY
from djl_python.engine.weights.linear import Module


def _experts(config: Config, module: str) -> Experts:
    """In safetensors their matrices are transposed, and gate and up columns alternate."""
    activation = Activation(CLAMPED_SILU, slope=float(config["swiglu_alpha"]), limit=float(config["swiglu_limit"]))
    stacks = replace(parts.expert_mlps(config, module, has_bias=True), activation=activation)
    if not config.get(GGUF_KEY):
        order = parts.ungroup(stacks.down.inputs, 1, 1)
        both = Module(f"{module}.experts.{{}}.alternating", len(order), True, order)
        up, down = replace(stacks.up, modules=(both,), is_transposed=True), replace(stacks.down, is_transposed=True)
        stacks = replace(stacks, up=up, down=down)
    return Experts(parts.router(config, f"{module}.router", has_bias=True), stacks)


def describe(config: Config) -> Decoder:
    rope, windows = read_rope(config), config.windows(lambda index: index % 2 == 0)

    def layer(index: int, at: str) -> Iterable[Layer]:
        module, has_bias = f"{at}self_attn", config["attention_bias"]
        mixer = parts.attention(
            config, module, has_bias=has_bias, rope=rope, window=windows[index], sinks=f"{module}.sinks"
        )
        return parts.pre_norm(config, at, mixer, _experts(config, f"{at}mlp"))

    return parts.decoder(config, layer)


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
FAMILIES = {
    "gpt_oss": Family(
        describe,
        {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000.0, "rope_parameters": _YARN}
        | {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "attention_bias": True}
        | {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "num_experts_per_tok": 4},
        aliases={"num_local_experts": "num_experts"},
        harmless="experts_per_token initial_context_length",  # copies of others
        renames={r"\.gate_up_proj": ".alternating"},
    )
}
