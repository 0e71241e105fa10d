"""An encoder that exists only as an ONNX file. Each input runs alone, so no padding changes its result."""

from pathlib import Path

import numpy as np

from djl_python.engine.encoders.head import Head
from djl_python.engine.kernels.memory import Floats
from protocol.errors import LoadError, missing_extra
from protocol.wire.encoding import EncoderInput

_INPUTS = "input_ids", "attention_mask", "token_type_ids", "position_ids"
_OUTPUTS = "logits", "last_hidden_state", "token_embeddings"


class OnnxEncoder:
    name = "ONNX Runtime"
    classifier = Head()  # the graph has its own

    def __init__(self, path: Path, threads: int) -> None:
        try:
            import onnxruntime
        except ImportError:
            raise LoadError(missing_extra(path.name, "onnxruntime", "onnx")) from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no class
            raise LoadError(f"Cannot load {path}: {str(error).splitlines()[0]}") from None
        inputs, outputs = self._session.get_inputs(), [each.name for each in self._session.get_outputs()]
        self._types = {each.name: np.int32 if "int32" in each.type else np.int64 for each in inputs}
        if unknown := self._types.keys() - set(_INPUTS):
            raise LoadError(f"{path} is no text encoder, since it takes {', '.join(sorted(unknown))}")
        self._output = next((name for name in _OUTPUTS if name in outputs), outputs[0])

    def run(self, inputs: list[EncoderInput]) -> list[Floats]:
        return list(map(self._run_one, inputs))

    def _run_one(self, each: EncoderInput) -> Floats:
        """Logits, or a vector that the graph has pooled, pass for a lone token's state."""
        rows = dict(zip(_INPUTS, (each.ids, [1] * len(each.ids), each.type_ids, range(len(each.ids))), strict=True))
        feed = {name: np.array([rows[name]], kind) for name, kind in self._types.items()}
        return np.atleast_2d(self._session.run([self._output], feed)[0][0]).astype(np.float32)
