"""From GGUF's names for tensors to transformers'."""

import re
from collections.abc import Mapping

from djl_python.engine.weights.tensors import Weight

Names = Mapping[str, str]  # modules, which keep their `.weight` or `.bias`; or whole tensors

_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>.*?)(?P<ending>\.weight|\.bias|)", re.DOTALL)


def mlp(
    module: str, ending: str = "", names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, str]:
    return {f"ffn_{part}{ending}": f"{module}.{name}" for part, name in zip(("gate", "up", "down"), names, strict=True)}


def experts(module: str, shared: str = "shared_expert") -> dict[str, str]:
    stacks = mlp(f"{module}.experts", "_exps") | {"ffn_gate_up_exps": f"{module}.experts.gate_up_proj"}
    routing = {"ffn_gate_inp": f"{module}.gate", "exp_probs_b.bias": f"{module}.gate.e_score_correction_bias"}
    return stacks | routing | mlp(f"{module}.{shared}", "_shexp") | {"ffn_gate_inp_shexp": f"{module}.{shared}_gate"}


def attention(module: str) -> dict[str, str]:
    projections = {f"attn_{part}": f"{module}.{part}_proj" for part in "qkv"} | {"attn_output": f"{module}.o_proj"}
    return projections | {f"attn_{part}_norm": f"{module}.{part}_norm" for part in "qk"}


def recurrence(module: str) -> dict[str, str]:
    own = {"in": "in_proj", "conv1d": "conv1d", "norm": "norm", "out": "out_proj"}
    return {
        f"ssm_{key}": f"{module}.{name}" for key, name in (own | {"a": "A_log", "d": "D", "dt.bias": "dt_bias"}).items()
    }


LLAMA = {
    "blk": "layers",
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **attention("self_attn"),
    **mlp("mlp"),
    **experts("mlp"),
}


def to_original_names(tensors: Mapping[str, Weight], own: Names) -> dict[str, Weight]:
    """`own` are the names that differ from Llama's. Any other tensor keeps its name, and is reported as unused."""
    names, found = LLAMA | dict(own), {}
    for name, tensor in tensors.items():
        layer, module, ending = match.groups() if (match := _NAME.fullmatch(name)) else (None, name, "")
        if module.startswith("rope_"):  # these are in the config
            continue
        whole, head = names.get(module + ending), names.get(module)
        if head and not whole:
            whole = head + ({".weight": "", ".bias": "_bias"}.get(ending, "") if module.endswith("_exps") else ending)
        found[name if not whole else whole if layer is None else f"{names['blk']}.{layer}.{whole}"] = tensor
    return found
