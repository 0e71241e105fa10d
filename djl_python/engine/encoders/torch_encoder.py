"""Any encoder of transformers. Inputs of like length share a pass, so there is little padding."""

import inspect
from typing import Any

import torch
import transformers

from djl_python.engine.encoders.head import Head
from djl_python.engine.encoders.refusals import refuse_missing_weights
from djl_python.engine.kernels.memory import Floats
from djl_python.engine.weights.checkpoint import Checkpoint
from djl_python.engine.weights.mapped import detach_from_files
from protocol.errors import LoadError
from protocol.wire.encoding import EncoderInput

_LEAST_FILL = 0.8  # of the longest input in its pass


class TorchEncoder:
    name = "transformers"
    classifier = Head()  # the model has its own, and its logits pass for a lone token's state

    def __init__(self, model: Any, classifies: bool) -> None:
        self._model = model
        self._classifies = classifies
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._padding = getattr(model.config, "pad_token_id", None)

    @classmethod
    def load_embedder(
        cls, checkpoint: Checkpoint, threads: int, trust_remote_code: bool, device: str
    ) -> "TorchEncoder":
        torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        architecture = (checkpoint.config.get("architectures") or [""])[0]
        kind = (
            transformers.AutoModelForTextEncoding if architecture.endswith("T5EncoderModel") else transformers.AutoModel
        )
        try:
            model, report = kind.from_pretrained(
                checkpoint.folder, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise LoadError(f"Cannot load {checkpoint.folder}: {str(error).splitlines()[0]}") from None
        refuse_missing_weights(checkpoint, [name for name in report["missing_keys"] if "pooler" not in name])
        detach_from_files(model)
        return cls(model.to(device), False)

    def run(self, inputs: list[EncoderInput]) -> list[Floats]:
        passes: list[list[int]] = []
        for index in sorted(range(len(inputs)), key=lambda index: -len(inputs[index].ids)):
            # A classifier on a decoder finds the last token by the padding id.
            fits = passes and len(inputs[index].ids) >= _LEAST_FILL * len(inputs[passes[-1][0]].ids)
            if fits and not (self._classifies and self._padding is None):
                passes[-1].append(index)
            else:
                passes.append([index])
        states = {
            at: each
            for group in passes
            for at, each in zip(group, self._run_pass([inputs[at] for at in group]), strict=True)
        }
        return [states[index] for index in range(len(inputs))]

    @torch.inference_mode()
    def _run_pass(self, inputs: list[EncoderInput]) -> list[Floats]:
        def padded(rows: list[list[int]], filler: int) -> torch.Tensor:
            return torch.tensor([row + [filler] * (len(rows[0]) - len(row)) for row in rows], device=self._model.device)

        arguments = {
            "input_ids": padded([each.ids for each in inputs], self._padding or 0),
            "attention_mask": padded([[1] * len(each.ids) for each in inputs], 0),
        }
        if self._takes_types and getattr(self._model.config, "type_vocab_size", 0) > 1:
            arguments["token_type_ids"] = padded([each.type_ids for each in inputs], 0)
        outputs = self._model(**arguments)[0].cpu().numpy()
        return [
            output[None] if self._classifies else output[: len(each.ids)]
            for output, each in zip(outputs, inputs, strict=True)
        ]
