"""Whisper: BART's layers, and two convolutions over mel frames in place of the encoder's embeddings."""

import math

from djl_python.engine.models import parts
from djl_python.engine.models.config import Config, Family
from djl_python.engine.models.description import Decoder, Layer
from djl_python.engine.models.encoder_decoders import bart
from djl_python.engine.weights.linear import linear
from djl_python.engine.weights.tensors import Weight, computed

_CONVOLUTIONS = "encoder.conv1", "encoder.conv2"


def describe(config: Config) -> Decoder:
    width, heard, said = config.hidden_size, config.size("max_source_positions"), config.size("max_target_positions")

    def stack(side: str) -> tuple[Layer, ...]:
        return *bart.layers(config, side, norms_first=True), parts.layer_norm(config, f"{side}.layer_norm")

    channels = zip(_CONVOLUTIONS, (config.size("num_mel_bins"), width), strict=True)
    convolutions = tuple(linear(name, 3 * inputs, width, True, is_exact=True) for name, inputs in channels)
    times = linear("encoder.embed_positions", width, heard, is_exact=True)  # also as its embedding, which no row reads
    encoder = Decoder(times, stack("encoder"), times, True, heard, positions=times, convolutions=convolutions)
    embedding, head = (linear(name, width, config.size("vocab_size")) for name in ("decoder.embed_tokens", "proj_out"))
    positions = linear("decoder.embed_positions", width, said, is_exact=True)
    return Decoder(embedding, stack("decoder"), head, True, said, positions=positions, encoder=encoder)


def _as_matrices(tensors: dict[str, Weight]) -> None:
    """A convolution is a product with three frames, one after another."""
    for name in tensors.keys() & {f"{module}.weight" for module in _CONVOLUTIONS}:
        outputs, *rest = tensors[name].shape
        tensors[name] = computed(tensors[name], lambda taps: taps.swapaxes(1, -1), (outputs, math.prod(rest)))


FAMILIES = {
    "whisper": Family(
        describe,
        bart.DEFAULTS | {"num_mel_bins": 80, "max_source_positions": 1500, "max_target_positions": 448},
        aliases=bart.ALIASES,
        fixed=bart.FIXED | {"scale_embedding": False},
        harmless=f"""{bart.HARMLESS} forced_decoder_ids median_filter_width use_weighted_layer_sum classifier_proj_size
            apply_spec_augment mask_time_prob mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length
            mask_feature_min_masks""",
        adjust=_as_matrices,
    )
}
