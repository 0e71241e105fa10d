"""The models with an encoder and a decoder that our kernels cover."""

from djl_python.engine.models.encoder_decoders import bart, t5, whisper

ENCODER_DECODERS = t5.FAMILIES | bart.FAMILIES | whisper.FAMILIES
