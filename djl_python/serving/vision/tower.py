"""From pixels to embeddings. The first and the last layers are transformers', and those between ours if they can be."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from djl_python.engine.encoders.vision_tower import KernelTower
from djl_python.engine.errors import Unsupported
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.models.vision_towers import find_layers
from djl_python.engine.runners.choice import device_for_others
from djl_python.engine.runners.transformers.checkpoint import check_finite
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.mapped import detach_from_files
from djl_python.engine.weights.tensors import Weight
from protocol.config.settings import Options

logger = logging.getLogger(__name__)

_OF_DECODER = re.compile(r"(model\.)?(language_model|text_model|layers|embed_tokens|norm|lm_head|mtp)\.")


class TowerFiles(NamedTuple):
    config: Any  # transformers', of the whole model
    processor: Any
    tensors: Mapping[str, Weight]  # under transformers' names
    folder: Path | None = None  # if the weights are not in safetensors files


class QwenProcessor:
    """transformers' own needs torchvision, for videos."""

    image_token = "<|image_pad|>"

    def __init__(self, image_processor: Any, tokenizer: Any) -> None:
        self.image_processor, self.tokenizer = image_processor, tokenizer

    def __call__(self, text: str, images: list[Any], add_special_tokens: bool, **settings: Any) -> dict[str, Any]:
        pixels = dict(self.image_processor(images, **settings))
        tokens = int(pixels["image_grid_thw"].prod()) // self.image_processor.merge_size**2
        return pixels | {"input_ids": torch.full((1, tokens), self.tokenizer.convert_tokens_to_ids(text))}


def read_folder(checkpoint: Checkpoint) -> TowerFiles:
    config = transformers.AutoConfig.from_pretrained(folder := checkpoint.folder)
    if config.model_type.startswith("qwen"):
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        processor: Any = QwenProcessor(images, transformers.AutoTokenizer.from_pretrained(folder))
    else:
        processor = transformers.AutoProcessor.from_pretrained(folder)
    tensors = {name: each for name, each in checkpoint.tensors.items() if not _OF_DECODER.match(name)}
    return TowerFiles(config, processor, tensors, None if tensors else folder)


class Tower:
    """One thread at a time may use it."""

    def __init__(self, files: TowerFiles, options: Options, threads: int) -> None:
        torch.set_num_threads(threads)
        config, tensors = files.config, files.tensors
        self.image_token_id: int = config.image_token_id
        self.whole_image_tokens: int = config.mm_tokens_per_image if config.model_type == "gemma3" else 0
        self.merge_size: int = getattr(config.vision_config, "spatial_merge_size", 0)
        layers = _load_layers(config, tensors, options, threads)
        self._device = device_for_others(options)
        self.name = "CPU kernels" if layers else "transformers" + ", on the GPU" * (self._device != "cpu")
        if layers:
            packed = set(find_layers(tensors).values())
            tensors = {name: each for name, each in tensors.items() if each not in packed}
            config.vision_config.num_hidden_layers, config.vision_feature_layer = 0, -1
        self._model = _load_without_decoder(config, tensors, files.folder).to(self._device)
        if layers:
            tower = getattr(self._model.model, "vision_tower", None) or self._model.model.vision_model
            tower.encoder = _KernelLayers(layers)
            tower.register_forward_hook(tower.encoder.add_hidden_states)

    @torch.inference_mode()
    def embed(self, pixels: dict[str, Any]) -> Floats:
        placed = transformers.BatchFeature(pixels).to(self._device)
        output = self._model.get_image_features(**placed, return_dict=True)
        levels = output.pooler_output, *(output.get("deepstack_features") or ())
        joined = torch.hstack([torch.cat([part.flatten(0, -2) for part in each]) for each in levels])
        embeddings: Floats = joined.cpu().numpy()
        return embeddings


class _KernelLayers(torch.nn.Module):
    def __init__(self, layers: KernelTower) -> None:
        super().__init__()
        self._layers = layers

    def forward(self, inputs_embeds: torch.Tensor, **_: Any) -> BaseModelOutput:
        """The tiles of one image are all of one size, so no patch is masked."""
        self._states: Any = torch.from_numpy(self._layers.run(inputs_embeds.numpy()))
        return BaseModelOutput(last_hidden_state=self._states)

    def add_hidden_states(self, _: object, __: object, output: Any) -> None:
        """LLaVA reads its features there."""
        output["hidden_states"] = (self._states,)
        del self._states


def _load_layers(config: Any, tensors: Mapping[str, Weight], options: Options, threads: int) -> KernelTower | None:
    if not options.allows_kernels or config.model_type.startswith("qwen"):
        return None
    try:
        if not isinstance(last := getattr(config, "vision_feature_layer", -1), int):
            raise Unsupported("the kernels give the features of one layer only")
        vision = config.vision_config.to_dict()
        return KernelTower(vision, last % (vision["num_hidden_layers"] + 1), tensors, options, threads)
    except Unsupported as reason:
        logger.info("The vision tower is transformers', since %s", reason)
        return None


def _load_without_decoder(config: Any, tensors: Mapping[str, Weight], folder: Path | None) -> Any:
    """The engine has the decoder."""
    vars(config).pop("quantization_config", None)  # a tower is left out of that
    text = config.text_config
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, 1, None
    floats = {name: torch.from_numpy(each.floats()) for name, each in tensors.items() if each.is_numeric}
    loader: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    settings = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with _quiet_transformers():
        model, report = loader.from_pretrained(folder, config=config, state_dict=floats or None, **settings)
    for name in sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        if not _OF_DECODER.match(name):
            raise ValueError(f"the checkpoint has no {name} of the right shape")
    model.set_input_embeddings(None)
    model.set_output_embeddings(None)
    check_finite(dict(model.named_parameters()))
    detach_from_files(model)
    return model


@contextlib.contextmanager
def _quiet_transformers() -> Iterator[None]:
    """It would list the decoder's weights as missing."""
    transformers.logging.disable_progress_bar()
    usual = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(usual)
