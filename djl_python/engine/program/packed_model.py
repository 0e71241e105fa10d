"""From a checkpoint to its description and its packed matrices."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from djl_python.engine.kernels.formats import Packed
from djl_python.engine.models import gguf
from djl_python.engine.models.description import Decoder, find_all
from djl_python.engine.models.families import Described
from djl_python.engine.models.tensor_names import rename
from djl_python.engine.models.vision_language import decoder_module
from djl_python.engine.program.recipes import choose_recipe, name_recipe
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.linear import Linear
from djl_python.engine.weights.packing import Packer
from djl_python.engine.weights.quantization_config import Quantization
from djl_python.engine.weights.quantized import join_layers
from djl_python.engine.weights.tensors import Weight
from djl_python.progress import Report
from protocol.config.settings import Options
from protocol.errors import shorten

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PackedModel:
    decoder: Decoder
    packer: Packer
    matrices: dict[Linear, list[Packed]]
    module: str  # transformers' name for the decoder
    mtp_head: Decoder | None = None  # if it was asked for. Its own matrices are not packed yet.

    def pack_mtp_head(self, head: Decoder, options: Options) -> "PackedModel":
        head = replace(head, embedding=self.decoder.embedding, head=self.decoder.head)
        own = (each for each in find_all(Linear, head) if each not in self.matrices)
        return PackedModel(head, self.packer, self.matrices | self.packer.pack(own, choose_recipe(head, options)), "")


def pack_model(
    checkpoint: Checkpoint, described: Described, options: Options, report: Report, has_head: bool = True
) -> PackedModel:
    """Raises Unsupported. As in transformers, the config says which tensors count."""
    model, family, unheeded, _, mtp_head = described
    if unheeded:
        logger.warning("The kernels ignore %s in config.json", shorten(", ".join(unheeded), 200))
    inside_vision = decoder_module(checkpoint.config)
    packer = Packer(_name_weights(checkpoint, described), report, name_recipe(options))
    model = _tie_embeddings(model, packer, not inside_vision) if has_head else replace(model, head=model.embedding)
    linears = list(dict.fromkeys(find_all(Linear, model)))
    narrows = name_recipe(options) == "exact" and packer.were_float16(linears)
    matrices = packer.pack(linears, (lambda *_: "F16") if narrows else choose_recipe(model, options))
    return PackedModel(model, packer, matrices, inside_vision or family.module, mtp_head)


def find_misshapen(checkpoint: Checkpoint, described: Described) -> str | None:
    """A matrix that does not fit `config.json`, on which any runner would fail. No weights are read."""
    tensors = _name_weights(checkpoint, described)
    for linear in find_all(Linear, described[0]):
        for module in linear.modules:
            tensor, shape = tensors.get(f"{module.name.format(0)}.weight"), (module.outputs, linear.inputs)
            if tensor and tensor.shape not in (shape, shape[::-1]):
                return f"{tensor.name} is {list(tensor.shape)}, but config.json makes it {list(shape)}"
    return None


def _name_weights(checkpoint: Checkpoint, described: Described) -> Mapping[str, Weight]:
    model, family, _, quantization, mtp_head = described
    tensors = rename(_list_weights(checkpoint, quantization), family.renames, model, mtp_head)
    if family.adjust:
        family.adjust(tensors)
    return tensors


def _list_weights(checkpoint: Checkpoint, quantization: Quantization | None) -> Mapping[str, Weight]:
    if checkpoint.gguf_parts:
        return gguf.read_tensors(checkpoint.gguf_parts)
    return join_layers(checkpoint.tensors, quantization) if quantization else checkpoint.tensors


def _tie_embeddings(model: Decoder, packer: Packer, warns: bool) -> Decoder:
    """Tied ones may be saved under either name, and two that differ are not tied after all."""
    if not model.ties_embeddings:
        return model
    both = {each.modules[0].name: each for each in (model.embedding, model.head)}
    saved = [name for name in both if packer.has(f"{name}.weight")]
    if len(saved) < 2 or packer.are_equal(saved, model.head.outputs, model.head.inputs):
        table = both[saved[0]] if saved else model.embedding
        return replace(model, embedding=table, head=table)
    if warns:
        logger.warning("config.json has tie_word_embeddings, but lm_head.weight differs, so it is used as it is")
    return model
