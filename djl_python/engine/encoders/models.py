"""The encoders that our kernels cover: BERT and its kin, ModernBERT, and decoders without their heads."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from djl_python.engine.encoders.head import Dense, Head, LayerNorm
from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.formats import Packed
from djl_python.engine.kernels.memory import Floats, Integers
from djl_python.engine.models import bert, modernbert
from djl_python.engine.models.description import Attention, Recurrence, ShortConvolution, find_all
from djl_python.engine.models.families import FAMILIES, Described, describe
from djl_python.engine.program.builder import Builder
from djl_python.engine.program.lowering import lower_layers, lower_without_head
from djl_python.engine.program.packed_model import pack_model
from djl_python.engine.program.recipes import choose_recipe, name_recipe
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.linear import Linear
from djl_python.engine.weights.packing import Packer
from djl_python.progress import Report
from protocol.config.settings import Options


class PackedEncoder(NamedTuple):
    packer: Packer
    matrices: dict[Linear, list[Packed]]
    width: int
    lower: Callable[[Builder], Floats]  # returns the buffer of the hidden state
    # Of ids, their types and their positions: the embeddings, unless the program looks them up itself.
    embed: Callable[[Integers, Integers, Integers], Floats] | None
    classifier: Head


def describe_encoder(config: dict[str, Any], options: Options, classifies: bool = False) -> bert.Bert | Described:
    """From a `config.json` alone. Raises Unsupported with the reason."""
    kind, families = config.get("model_type", ""), modernbert.FAMILIES | ({} if classifies else FAMILIES)
    if kind not in families or config.get("auto_map"):
        return bert.describe_bert(config)
    described = describe(config, options, families)
    layers = described.decoder.layers
    has_state = any(any(find_all(part, layers)) for part in (Recurrence, ShortConvolution))
    if has_state or any(mixer.kv_source for mixer in find_all(Attention, layers)):
        raise Unsupported("the kernels do not cover an encoder with recurrent layers or shared keys")
    return described


def pack_encoder(checkpoint: Checkpoint, options: Options, classifies: bool, report: Report) -> PackedEncoder:
    described = describe_encoder(checkpoint.config, options, classifies)
    if isinstance(described, bert.Bert):
        return _pack_bert(checkpoint, described, options, classifies, report)
    model = pack_model(checkpoint, described, options, report, has_head=False)
    width = model.decoder.embedding.inputs
    classifier = _read_modernberts_classifier(checkpoint.config, model.packer, width) if classifies else Head()
    return PackedEncoder(
        model.packer, model.matrices, width, lambda build: lower_without_head(build, model.decoder), None, classifier
    )


def _pack_bert(
    checkpoint: Checkpoint, model: bert.Bert, options: Options, classifies: bool, report: Report
) -> PackedEncoder:
    packer, width = (
        Packer(tensors := bert.with_berts_names(checkpoint.tensors), report, name_recipe(options)),
        model.width,
    )
    kinds = ["word", "position"] + ["token_type"] * packer.has("embeddings.token_type_embeddings.weight")
    names = [f"embeddings.{kind}_embeddings.weight" for kind in kinds]
    for name in names:
        packer.matrix(name, width)
    tables = [(tensors[name], np.array(tensors[name].stored())) for name in names]
    first_position = bert.first_position(checkpoint.config)

    def embed(ids: Integers, type_ids: Integers, positions: Integers) -> Floats:
        pairs = zip(tables, (ids, _number(ids, positions, first_position), type_ids), strict=False)
        # Some models know one token type only.
        total, *others = (table.widen(stored.take(indices, 0, mode="clip")) for (table, stored), indices in pairs)
        for each in others:
            total += each
        return total

    def lower(build: Builder) -> Floats:
        lower_layers(build, model.layers, width, hidden := build.rows("hidden", width))
        return hidden

    dense = [
        _read_dense(packer, name, width, activation) for name, activation in model.classifier.items() if classifies
    ]
    matrices = packer.pack(find_all(Linear, model.layers), choose_recipe(model.layers, options))
    return PackedEncoder(packer, matrices, width, lower, embed, Head(layers=dense))


def _number(ids: Integers, positions: Integers, first: int) -> Integers:
    """Rows of the table of positions. RoBERTa skips padding tokens, which a text may spell out."""
    is_padding = ids == first - 1
    before = np.cumsum(is_padding) - is_padding
    skipped = before - before[np.arange(len(ids)) - positions]
    return np.where(is_padding, first - 1, positions + first - skipped)


def _read_modernberts_classifier(config: dict[str, Any], packer: Packer, width: int) -> Head:
    weight, bias = packer.tensor("head.norm.weight", width).floats(), packer.bias("head.norm.bias", width)
    first, last = _read_dense(packer, "head.dense", width, "GELU"), _read_dense(packer, "classifier", width, "Identity")
    norm = LayerNorm(weight, bias, config.get("norm_eps", 1e-5))
    return Head(["mean" if config.get("classifier_pooling") == "mean" else "cls"], [first, norm, last])


def _read_dense(packer: Packer, module: str, width: int, activation: str) -> Dense:
    weight = packer.matrix(f"{module}.weight", width).floats()
    return Dense(weight, packer.bias(f"{module}.bias", len(weight)), activation)
