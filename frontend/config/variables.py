"""The environment variables of DJL Serving, its LMI image and SageMaker, as the keys that they stand for."""

from collections.abc import Mapping

from protocol.config.properties import Entries, Entry

# These fill a model's key only where nothing else sets it. Of two for one key, the later wins.
_MODEL_FALLBACKS = {
    "SERVING_MIN_WORKERS": "minWorkers",
    "SERVING_MAX_WORKERS": "maxWorkers",
    "SERVING_RETRY_THRESHOLD": "retry_threshold",
    "MAX_CONCURRENT_REQUESTS": "job_queue_size",
    "SM_NUM_GPUS": "option.tensor_parallel_degree",
    "TENSOR_PARALLEL_DEGREE": "option.tensor_parallel_degree",
    "PIPELINE_PARALLEL_DEGREE": "option.pipeline_parallel_degree",
    "PREDICT_TIMEOUT": "option.predict_timeout",
    "MODEL_LOADING_TIMEOUT": "option.model_loading_timeout",
    "PYTHON_EXECUTABLE": "option.pythonExecutable",
    "DJL_ENTRY_POINT": "option.entryPoint",
    "HF_MODEL_QUANTIZE": "option.quantize",
    "HF_MODEL_TRUST_REMOTE_CODE": "option.trust_remote_code",
    "MAX_BATCH_SIZE": "option.max_rolling_batch_size",
    "MAX_BATCH_PREFILL_TOKENS": "option.max_rolling_batch_prefill_tokens",
    "CUDA_MEMORY_FRACTION": "option.gpu_memory_utilization",
}
_HUB = {"HF_MODEL_ID": "option.model_id", "HF_REVISION": "option.revision", "HF_TASK": "option.task"}
# These beat the model's file.
_MODEL_OVERRIDES = {
    "SAGEMAKER_STARTUP_TIMEOUT": "option.model_loading_timeout",
    "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "option.predict_timeout",
}


def model_fallbacks(environment: Mapping[str, str]) -> Entries:
    entries = _read(environment, _MODEL_FALLBACKS)
    if graphs := environment.get("ENABLE_CUDA_GRAPHS"):
        entries["option.enforce_eager"] = Entry(str(graphs.lower() != "true").lower(), "ENABLE_CUDA_GRAPHS")
    return entries


def hub_fallbacks(environment: Mapping[str, str]) -> Entries:
    return _read(environment, _HUB) if environment.get("HF_MODEL_ID") else {}


def model_overrides(environment: Mapping[str, str]) -> Entries:
    entries = _read(environment, _MODEL_OVERRIDES)
    for key in ("minWorkers", "maxWorkers"):
        entries |= _read(environment, {"SAGEMAKER_NUM_MODEL_WORKERS": key})
    return entries


def server_overrides(environment: Mapping[str, str]) -> Entries:
    entries = {}
    if megabytes := environment.get("SAGEMAKER_MAX_PAYLOAD_IN_MB", "").strip():
        size = str(int(megabytes) << 20) if megabytes.isdecimal() else megabytes
        if size != "0":  # SageMaker's way to say that it sets no limit
            entries["max_request_size"] = Entry(size, "SAGEMAKER_MAX_PAYLOAD_IN_MB")
    if port := environment.get("SAGEMAKER_BIND_TO_PORT"):
        address = Entry(f"http://0.0.0.0:{port}", "SAGEMAKER_BIND_TO_PORT")
        entries |= {"inference_address": address, "management_address": address}
    return entries | _read(
        environment,
        {
            "SAGEMAKER_MAX_REQUEST_SIZE": "max_request_size",
            "SAGEMAKER_MULTI_MODEL": "multi_model",
            "ALLOW_REQUEST_HANDLER_OVERRIDE": "allow_request_handler_override",
        },
    )


def _read(environment: Mapping[str, str], keys: Mapping[str, str]) -> Entries:
    return {key: Entry(environment[name], name) for name, key in keys.items() if environment.get(name)}
