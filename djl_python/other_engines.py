"""The modules of DJL's other engines, which handlers import. Each is a row: our own names under theirs, or advice."""

import importlib
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

ADVICE = (
    "Write instead: from djl_python.huggingface import HuggingFaceService. "
    "It reads the same options, and its initialize(properties) and inference(inputs) run Rollserve's own engine"
)

_SERVICE = "huggingface", "HuggingFaceService"
_ASYNC_SERVICE = "lmi_vllm.vllm_async_service", "VLLMHandler"
_BACKEND = "builtin.engine_rolling_batch", "EngineRollingBatch"
_PROPERTIES = "properties_manager.hf_properties", "HuggingFaceProperties"

# A module has all the names of the one of ours that stands in for it, and our class under one more.
_STAND_INS = {
    "tensorrt_llm": ("TRTLLMService", *_SERVICE),
    "tensorrt_llm_python": ("TRTLLMPythonService", *_SERVICE),
    "deepspeed": ("DeepSpeedService", *_SERVICE),
    "fastertransformer": ("FasterTransformerService", *_SERVICE),
    "transformers_neuronx": ("TransformersNeuronXService", *_SERVICE),
    "lmi_trtllm": ("TensorRTLlmAsyncService", *_ASYNC_SERVICE),
    "lmi_trtllm.trtllm_async_service": ("TensorRTLlmAsyncService", *_ASYNC_SERVICE),
    "rolling_batch.vllm_rolling_batch": ("VLLMRollingBatch", *_BACKEND),
    "rolling_batch.lmi_dist_rolling_batch": ("LmiDistRollingBatch", *_BACKEND),
    "rolling_batch.scheduler_rolling_batch": ("SchedulerRollingBatch", *_BACKEND),
    "rolling_batch.trtllm_rolling_batch": ("TRTLLMRollingBatch", *_BACKEND),
    "properties_manager.vllm_rb_properties": ("VllmRbProperties", *_PROPERTIES),
    "properties_manager.lmi_dist_rb_properties": ("LmiDistRbProperties", *_PROPERTIES),
    "properties_manager.scheduler_rb_properties": ("SchedulerRbProperties", *_PROPERTIES),
    "properties_manager.trt_properties": ("TensorRtLlmProperties", *_PROPERTIES),
    "properties_manager.tnx_properties": ("TransformerNeuronXProperties", *_PROPERTIES),
    "properties_manager.ds_properties": ("DeepSpeedProperties", *_PROPERTIES),
}
# These take or give another engine's own objects.
_INTERNALS = {
    *("chat_completions", "multimodal", "neuron_utils", "scheduler", "seq_scheduler", "transformers_neuronx_scheduler"),
    *(f"rolling_batch.{name}" for name in ("deepspeed_rolling_batch", "neuron_rolling_batch")),
    *("rolling_batch.rolling_batch_vllm_utils", "lmi_vllm.request_response_utils"),
}


class OtherEngines:
    """A finder and loader for `sys.meta_path`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        if package != __package__ or not (rest in _STAND_INS or rest in _INTERNALS):
            return None
        return ModuleSpec(name, self, is_package=rest == "lmi_trtllm")  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if (rest := module.__name__.partition(".")[2]) in _INTERNALS:
            raise ImportError(f"{module.__name__} is a part of an engine that Rollserve replaces. {ADVICE}")
        theirs, path, ours = _STAND_INS[rest]
        names = vars(importlib.import_module(f"{__package__}.{path}"))
        vars(module).update({name: value for name, value in names.items() if not name.startswith("__")})
        setattr(module, theirs, names[ours])
