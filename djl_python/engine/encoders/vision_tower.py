"""A vision tower's layers on our CPU kernels. They are nearly all of its work."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from djl_python.engine.kernels.memory import Floats
from djl_python.engine.kernels.thread_pool import ThreadPool
from djl_python.engine.models.description import find_all
from djl_python.engine.models.vision_towers import describe_tower, find_layers
from djl_python.engine.program.builder import Builder
from djl_python.engine.program.encoder_pass import EncoderPass, in_place
from djl_python.engine.program.lowering import lower_layers
from djl_python.engine.program.recipes import choose_recipe, name_recipe
from djl_python.engine.weights.linear import Linear
from djl_python.engine.weights.packing import Packer
from djl_python.engine.weights.tensors import Weight
from djl_python.progress import report_progress
from protocol.config.settings import Options


class KernelTower:
    def __init__(
        self, config: Mapping[str, Any], layers: int, tensors: Mapping[str, Weight], options: Options, threads: int
    ) -> None:
        """Raises Unsupported."""
        # A tower waits for arithmetic, not for memory, so fewer than 8 bits would gain nothing.
        options = options.model_copy(update={"quantize": "int8"}) if options.rounded_bits else options
        described, width = describe_tower(config, layers), config["hidden_size"]
        packer = Packer(find_layers(tensors), report_progress, name_recipe(options))
        matrices = packer.pack(find_all(Linear, described), choose_recipe(described, options))

        def lower(build: Builder) -> tuple[Floats, Floats]:
            lower_layers(build, described, width, hidden := build.rows("hidden", width))
            return in_place(hidden, width)

        patches = (config["image_size"] // config["patch_size"]) ** 2 + 1  # CLIP has a token for the whole
        self._pass = EncoderPass(packer, matrices, lower, ThreadPool(threads), patches)

    def run(self, tiles: Floats) -> Floats:
        """`[tiles, patches, width]`, in and out."""
        states = np.empty_like(tiles)
        for tile, target in zip(tiles, states, strict=True):
            target[:] = self._pass.run([len(tile)], tile)
        return states
