"""A `config.json` as a family reads it. It notes what was read, so that no option goes unheeded."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from djl_python.engine.errors import Unsupported
from djl_python.engine.models.description import Decoder
from djl_python.engine.weights.tensors import Weight
from protocol.config.settings import Options
from protocol.errors import shorten

# These say nothing about what a trained model computes: bookkeeping, training, tokens and sampling. How the weights
# are quantized is read elsewhere.
_HARMLESS = re.compile(
    r"""_.* | .*_version | unsloth.* | transformers[._].* | model_type | architectures | auto_map | (torch_)?dtype
    | name_or_path | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params | prefix
    | tokenizer_(class|name) | return_dict(_in_generate)? | output_.* | use_cache | cache_implementation | torchscript
    | use_bfloat16 | tf_legacy_loss | chunk_size_feed_forward | is_decoder | tie_encoder_decoder | use_flash_attn
    | .*dropout | .*pdrop | initializer_range | init_.* | .*_loss_coef | gradient_checkpointing | pretraining_tp
    | .*_token_(ids?|index) | bad_words_ids | (begin_)?suppress_tokens | (max|min)_length | do_sample | temperature
    | top_[kp] | typical_p | num_beams | num_beam_groups | num_return_sequences | early_stopping | .*_penalty
    | .*no_repeat_ngram_size | remove_invalid_values | num_logits_to_keep | quantization_config""",
    re.VERBOSE,
)
_FIXED = {"is_causal": True, "add_cross_attention": False, "is_encoder_decoder": False, "pruned_heads": {}}
_OLDER_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}
_MOST_LAYERS = 4096

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class Family:
    describe: Callable[["Config"], Decoder]
    defaults: Mapping[str, Any]  # what transformers assumes where the file is silent
    _: KW_ONLY
    aliases: Mapping[str, str] = field(default_factory=dict)  # from the family's own keys to the usual ones
    fixed: Mapping[str, Any] = field(default_factory=dict)  # options that are covered with this one value
    harmless: str = ""  # more such keys, with spaces between
    module: str = "model"  # transformers' name for the decoder, which adapters use
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns in tensors' names, and what they become
    adjust: Callable[[dict[str, Weight]], None] | None = None  # changes the renamed tensors in place
    mtp_head: Callable[["Config", Decoder], Decoder] | None = None  # it gets the model's own description
    # An unknown option is only a warning. These families were released so, and a deployment must keep its runner.
    is_lenient: bool = False


class Config:
    """Raises Unsupported for what it cannot give."""

    def __init__(self, stored: Mapping[str, Any], family: Family, options: Options) -> None:
        self.options = options
        self._stored = {key: value for key, value in stored.items() if key not in family.aliases}
        self._stored |= {usual: stored[own] for own, usual in family.aliases.items() if own in stored}
        self._defaults = family.defaults
        self._read = set(family.harmless.split())
        self._unknown_inside: set[str] = set()
        for key, value in (_FIXED | dict(family.fixed)).items():
            if self.get(key) not in (None, value):
                raise self.refusal(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._stored.get(key, self._defaults.get(key, default))

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise Unsupported(f"the kernels do not cover a config.json that leaves out {key}")
        return value

    def assume(self, key: str, value: Any) -> None:
        """Set an option that follows from others, whatever the file says."""
        self._stored[key] = value

    def size(self, key: str, default: int | None = None) -> int:
        value = default if default and self.get(key) is None else self[key]
        if type(value) is not int or value < 1:
            raise self.refusal(key)
        return value

    def inside(self, key: str, values: Mapping[str, Any], known: Collection[str]) -> None:
        """Note the options that are not `known` among `values`, which stand under `key`."""
        self._unknown_inside |= {f"{key}.{name}" for name in _unknown(values, {*known, *_FIXED})}

    def refusal(self, key: str) -> Unsupported:
        return Unsupported(f"the kernels do not cover {key}={shorten(repr(self.get(key)))}")

    @property
    def unknown(self) -> list[str]:
        return sorted(_unknown(self._stored, self._read) | self._unknown_inside)

    @property
    def hidden_size(self) -> int:
        return self.size("hidden_size")

    @property
    def heads(self) -> int:
        return self.size("num_attention_heads")

    @property
    def kv_heads(self) -> int:
        return self.size("num_key_value_heads", self.heads)

    @property
    def head_size(self) -> int:
        return self.size("head_dim", self.hidden_size // self.heads)

    @property
    def layers(self) -> range:
        if self.size("num_hidden_layers") > _MOST_LAYERS:
            raise self.refusal("num_hidden_layers")
        return range(self["num_hidden_layers"])

    def layer_types(self, default: Callable[[int], str], known: Collection[str] = (FULL, SLIDING)) -> list[str]:
        """`default` gives a layer's type by its index, where the file lists none."""
        computed = list(map(default, self.layers))
        types = [_OLDER_LAYER_TYPES.get(each, each) for each in self.get("layer_types") or computed]
        if len(types) < len(computed) or not set(types) <= set(known):
            raise self.refusal("layer_types")
        return types[: len(computed)]

    def windows(self, slides: Callable[[int], bool]) -> list[int | None]:
        """The positions that each layer sees, if not all. `slides` is the default, as above."""
        window = self.get("sliding_window")
        types = self.layer_types(lambda index: SLIDING if slides(index) else FULL)
        return [window or None if kind == SLIDING else None for kind in types]


def _unknown(values: Mapping[str, Any], known: Collection[str]) -> set[str]:
    return {key for key, value in values.items() if not (value is None or key in known or _HARMLESS.fullmatch(key))}
